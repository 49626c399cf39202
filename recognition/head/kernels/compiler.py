"""Compiles cpu.c for this very CPU when it is first needed, and caches the result."""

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

from recognition.files import atomic_path, cache_home

_SOURCE = Path(__file__).with_name("cpu.c")
# Never -ffast-math: it would hide NaN, and change the whole process's floating-point mode.
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math"]
_FASTEST_FIRST = [
    ["-march=native", "-mprefer-vector-width=512", "-fopenmp"],
    ["-march=native", "-fopenmp"],
    ["-march=native", "-fopenmp-simd"],
    ["-fopenmp-simd"],
]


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
