"""Calls the kernels of cpu.c."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability

from recognition.files import atomic_path, cache_home
from recognition.head.kernels.plain import Kernels, smallest_exponent
from recognition.head.kernels.records import AdamRule, SgdRule

_SOURCE = Path(__file__).with_name("cpu.c")
# Never -ffast-math: it would hide NaN, and change the whole process's floating-point mode.
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math"]
_FASTEST_FIRST = [
    ["-march=native", "-mprefer-vector-width=512", "-fopenmp"],
    ["-march=native", "-fopenmp"],
    ["-march=native", "-fopenmp-simd"],
    ["-fopenmp-simd"],
]


class CpuKernels(Kernels):
    name = "C"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._library = load_library()

    def multiply(self, left: Tensor, right: Tensor, *, recurring: bool = True) -> Tensor:
        # Without AVX-512, torch.mm is faster on large matrices. Timing both would make runs differ.
        if min(*left.shape, *right.shape) >= 512 and get_cpu_capability() == "AVX2":
            recurring = False
        # oneDNN takes its left operand by rows, and PyTorch's own copy to that order is slow.
        by_columns = left.T.is_contiguous() and not left.is_contiguous()
        if by_columns and recurring and left.dtype == torch.float32 and right.is_contiguous():
            if right.numel() < left.numel():
                return super().multiply(self._transposed(right), left.T).T
            left = self._transposed(left.T)
        return super().multiply(left, right, recurring=recurring)

    def unit_rows(self, centers: Tensor, rows: Tensor, out: Tensor) -> None:
        if out.dtype != torch.float32 or not centers.is_contiguous():
            return super().unit_rows(centers, rows, out)
        self._call("unit_rows", centers, rows, out, *out.shape)

    def hide(self, cosines: Tensor, places: Tensor, start: int) -> Tensor:
        if cosines.dtype != torch.float32 or not cosines.is_contiguous():
            return super().hide(cosines, places, start)
        self._call("hide", cosines, places, start, places.shape[0], *cosines.shape)
        return cosines

    def exponentiate(
        self, cosines: Tensor, peaks: Tensor, scale: float, offset: float, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        if out.dtype != torch.float32 or cosines.dtype != torch.float32:
            return super().exponentiate(cosines, peaks, scale, offset, out)
        peaks, sums = peaks.clone(), torch.zeros_like(peaks)
        numbers = (*out.shape, float(scale), float(offset), smallest_exponent(out.dtype))
        self._call("exponentiate", cosines, peaks, sums, out, *numbers)
        return peaks, sums

    def add_samples(
        self,
        gradient: Tensor,
        start: int,
        places: Tensor,
        samples: Tensor,
        directions: Tensor,
        factors: Tensor,
    ) -> None:
        tensors = (gradient, places, samples, directions, factors)
        self._call("add_samples", *tensors, start, places.shape[0], *gradient.shape)

    def sgd(self, rule: SgdRule, rows: Tensor, gradient: Tensor, factor: Tensor) -> None:
        if rule.skip or not _is_supported(rule.centers, rule.velocity):
            return super().sgd(rule, rows, gradient, factor)
        self._call(
            "sgd",
            *(rule.centers, rule.velocity, rows, gradient, factor, *gradient.shape),
            *map(float, (rule.lr, rule.momentum, rule.weight_decay)),
            *(rule.seed, rule.velocity.dtype == torch.bfloat16),
        )

    def adam(
        self,
        rule: AdamRule,
        rows: Tensor,
        gradient: Tensor | None,
        factor: Tensor | None,
        rate: Tensor | None,
    ) -> Tensor:
        if rule.skip or not _is_supported(rule.centers, rule.mean):
            return super().adam(rule, rows, gradient, factor, rate)
        squares = rule.centers.new_empty((len(rows), 2))
        self._call(
            "adam",
            *(rule.centers, rule.mean, rule.square, rule.steps),
            *(rows, gradient, factor, rate, squares, len(rows), rule.centers.shape[1]),
            *map(float, (rule.beta1, rule.beta2, rule.eps, rule.weight_decay)),
            *(rule.seed, rule.mean.dtype == torch.bfloat16),
        )
        return squares

    def _transposed(self, matrix: Tensor) -> Tensor:
        out = matrix.new_empty(matrix.T.shape)
        self._call("transpose", matrix, out, *matrix.shape)
        return out

    def _call(self, name: str, *arguments: Tensor | float | None) -> None:
        """Tensors go as pointers, floats as doubles and integers as 64 bits."""
        converted: list[object] = []
        for argument in (*arguments, torch.get_num_threads()):
            if isinstance(argument, Tensor):
                if not argument.is_contiguous():
                    raise ValueError(f"The {name} kernel takes only contiguous tensors.")
                converted.append(ctypes.c_void_p(argument.data_ptr()))
            elif isinstance(argument, float):
                converted.append(ctypes.c_double(argument))
            else:
                converted.append(None if argument is None else ctypes.c_int64(argument))
        getattr(self._library, name)(*converted)


def _is_supported(centers: Tensor, state: Tensor) -> bool:
    """A row must fit a thread's stack. Users may also have replaced the centres."""
    return (
        centers.is_contiguous()
        and centers.shape == state.shape
        and centers.shape[1] <= 2**14
        and state.dtype in (torch.float32, torch.bfloat16)
    )


def load_library() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    identity = repr([_SOURCE.read_bytes(), compiler, _FLAGS, _FASTEST_FIRST, _processor()])
    name = f"kernels-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    cached = cache_home() / name
    with suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, name)
        _compile(compiler, built)
        # The cache may be read-only, and the temporary folder may forbid running code.
        with suppress(OSError):
            with atomic_path(cached) as partial:
                shutil.copy(built, partial)
            return ctypes.CDLL(str(cached))
        return ctypes.CDLL(str(built))


def _compile(compiler: list[str], library: Path) -> None:
    if shutil.which(compiler[0]) is None:
        raise FileNotFoundError(f"There is no C compiler {compiler[0]!r}. Install one, or set CC.")
    for flags in _FASTEST_FIRST:
        command = [*compiler, *_FLAGS, *flags, str(_SOURCE), "-o", str(library), "-lm"]
        # In a process group of its own, so that a signal which asks training to stop spares it.
        result = subprocess.run(command, capture_output=True, process_group=0)
        if result.returncode == 0:
            return
    raise OSError(f"{compiler[0]} failed: {result.stderr.decode(errors='replace')[-500:]}")


def _processor() -> list[str]:
    """Hosts with different CPUs may share one home folder."""
    features: list[str] = []
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        features = sorted(set(re.findall(r"^(?:flags|Features|model name)\s*:.*", text, re.M)))
    return [platform.machine(), *(features or [platform.node()])]
