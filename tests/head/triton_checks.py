"""What can be checked of the Triton kernels without a GPU. test_kernels.py runs each part."""

import itertools
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from recognition.head.kernels import gpu
from recognition.head.kernels.verify import check_against_plain
from tests.head.test_training_steps import OPTIMIZERS, follow_the_reference

POINTER_TO = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int16: "*i16",
    torch.int64: "*i64",
}


def interpret():
    kernels = gpu.TritonKernels(torch.device("cpu"))
    check_against_plain(kernels)
    check_against_plain(kernels, width=512, batch_size=130)
    with mock.patch("recognition.head.partial_fc.choose_kernels", return_value=kernels):
        for optimizer in OPTIMIZERS:
            follow_the_reference(optimizer, accumulate=2, sample_rate=0.4)


class Compiling:
    """Stands in for a kernel, and compiles it for the very arguments of each launch."""

    def __init__(self, kernel):
        self.kernel, self.binaries = kernel, []

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, num_warps=4, **constants):
        types = [
            POINTER_TO[value.dtype]
            if isinstance(value, torch.Tensor)
            else {int: "i32", float: "fp32"}[type(value)]
            for value in arguments
        ]
        kinds = itertools.chain(types, itertools.repeat("constexpr"))
        source = ASTSource(
            self.kernel, dict(zip(self.kernel.arg_names, kinds, strict=False)), constants
        )
        for capability in (80, 90):
            target = GPUTarget("cuda", capability, 32)
            compiled = triton.compile(source, target, {"num_warps": num_warps})
            self.binaries.append(compiled.asm["cubin"])


def compile_all():
    from recognition.head.kernels.verify import _exercise

    names = [name for name in vars(gpu) if name.endswith("_kernel")]
    stand_ins = {name: Compiling(getattr(gpu, name)) for name in names}
    with mock.patch.multiple(gpu, **stand_ins):
        _exercise(gpu.TritonKernels(torch.device("cpu")), 512, 1024)
    assert len(names) == 4
    assert all(stand_in.binaries and all(stand_in.binaries) for stand_in in stand_ins.values())
