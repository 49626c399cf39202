"""What can be checked of the Triton kernels without a GPU. test_kernels.py runs each part."""

import re
import subprocess
import sys
import tempfile
from itertools import product
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import recognition as r
from recognition.head.kernels import Kernels, gpu
from recognition.head.kernels.verify import check_against_plain, exercise
from tests.head.test_training_steps import OPTIMIZERS, follow_the_reference, follow_variant

CPU = torch.device("cpu")


def using(kernels):
    return mock.patch("recognition.head.partial_fc.choose_kernels", return_value=kernels)


def interpret():
    kernels = gpu.TritonKernels(CPU)
    check_against_plain(kernels, 72, torch.float16, (19, 130))
    check_against_plain(kernels, 512, torch.float32, (16,))


def spoil_one_gradient():
    for kernels, value in product((Kernels(CPU), gpu.TritonKernels(CPU)), (torch.nan, torch.inf)):
        of_terms, rows = torch.ones(3, 5, dtype=torch.float64), torch.ones(5, 8)
        of_terms[2, 3] = value
        assert not kernels.sample_gradients(of_terms, rows, rows, 64, 4.0)[2].isfinite()


def train_in_the_interpreter():
    with using(gpu.TritonKernels(CPU)):
        for optimizer in OPTIMIZERS:
            follow_the_reference(optimizer, sample_rate=0.4, tile_size=16)
        follow_variant("both", sample_rate=0.2, tile_size=None)
        half = {"product_dtype": torch.float16, "tolerance": 0.1, "logit_budget_mb": 0}
        follow_the_reference(accumulate=2, sample_rate=0.4, tile_size=16, **half)


class Compiling(gpu.TritonKernels):
    """Each launch goes through Triton's own specialisation, and ends before the driver."""

    def __init__(self, capability):
        super().__init__(CPU)
        self.binaries = {}
        driver = mock.Mock()
        driver.get_current_device.return_value = capability
        driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel, grid, *arguments, **named):
        binary = kernel.run(*arguments, grid=grid, warmup=True, **named)
        self.binaries[binary.hash] = binary
        if kernel is gpu.per_sample.targets_kernel:  # Later steps index with its results.
            arguments[4].zero_(), arguments[5].zero_()
        if kernel is gpu.per_sample.earliest_kernel:
            arguments[0].zero_(), arguments[4].fill_(True)


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}


def compile_as_in_training(capability):
    kernels = Compiling(capability)
    exercise(kernels, 512, torch.float16, (37, 48))
    at_start = dict(kernels.binaries)
    shapes = [
        (64, 1, {"sample_rate": 0.5}),
        (21, 2, {"sample_rate": 0.3}),
        (32, 2, {"sub_centers": 3}),
    ]
    optimizers = (r.CenterSGD, r.CenterAdamW, r.CenterLamb)
    with using(kernels):
        for (size, passes, options), kind in product(shapes, optimizers):
            head = r.PartialFC(512, 999, product_dtype=torch.float16, tile_size=128, **options)
            optimizer = kind(head, 0.1, state_dtype=torch.bfloat16 if size == 21 else None)
            for _ in range(passes):
                head(torch.ones(size, 512, requires_grad=True), torch.arange(size)).backward()
            optimizer.step()
    late = [own.name for key, own in kernels.binaries.items() if key not in at_start]
    assert not late, f"Compiled outside the start-up check: {late}"

    modules = (gpu.per_row, gpu.per_sample, gpu.per_block)
    names = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {binary.name for binary in at_start.values()} == names
    used = [(binary.name, resources(binary)) for binary in at_start.values()]
    spilling = [(name, own) for name, own in used if own["STACK"] or own["LOCAL"]]
    assert not spilling, spilling
    for binary in (own for own in at_start.values() if own.name == "product_kernel"):
        print(capability, resources(binary), "shared", binary.metadata.shared)
        assert ("wgmma" if capability == 90 else "mma.sync") in binary.asm["ptx"]
        assert binary.metadata.shared <= 99 * 2**10, "more than an A10 or an RTX 4090 has"


if __name__ == "__main__":
    for own in sys.argv[1:]:
        compile_as_in_training(int(own))
