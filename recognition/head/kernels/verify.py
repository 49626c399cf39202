"""The start-up check of fused kernels against the plain ones."""

import torch
from torch import Tensor

from recognition.head.kernels.plain import AdamRule, Kernels, SgdRule


def check_against_plain(kernels: Kernels, *, width: int = 72, batch_size: int = 37) -> None:
    """Raise if any kernel, for any dtype, disagrees on a small problem of awkward sizes."""
    found = _exercise(kernels, width, batch_size)
    expected = _exercise(Kernels(kernels.device), width, batch_size)
    for name, wanted in expected.items():
        # A difference in the last bit of fp32 can move a 16-bit value by a whole step.
        tolerance = 2e-2 if "float16" in name else 1e-4
        wanted = wanted.float()
        slack = 1e-2 * tolerance * float(wanted.abs().max())
        if not torch.allclose(found[name].float(), wanted, rtol=tolerance, atol=slack):
            raise ArithmeticError(f"{kernels.name} kernels disagree with plain PyTorch on {name}.")


def _exercise(kernels: Kernels, width: int, batch_size: int) -> dict[str, Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(kernels.device)

    results: dict[str, Tensor] = {}
    weights, units = normal(70, batch_size), normal(70, width)
    results["a product"] = kernels.multiply(weights.T, units)
    results["a product of a wider matrix"] = kernels.multiply(units.T, weights)
    rows = torch.tensor([0, 3, 4, 9, 10], device=kernels.device)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        units = normal(len(rows), width).to(dtype)
        kernels.unit_rows(normal(11, width), rows, units)
        cosines, out = normal(70, batch_size).tanh(), normal(70, batch_size).to(dtype)
        cosines[5].fill_(-torch.inf)
        peaks, sums = kernels.exponentiate(cosines, normal(batch_size).clamp(max=1), 64, 2, out)
        named = {"unit rows": units, "exponentials": out, "peaks": peaks, "sums": sums}
        results |= {f"{name} in {dtype}": value for name, value in named.items()}

    for dtype in (torch.float32, torch.bfloat16):
        factor, rate = normal().abs() + 0.5, normal().abs() + 0.1
        sgd = SgdRule(normal(11, width), normal(11, width).to(dtype), 0.1, 0.9, 0.05, 7)
        kernels.sgd(sgd, rows, normal(len(rows), width), factor)
        mean, square = normal(11, width).to(dtype), (normal(11, width).abs() + 0.1).to(dtype)
        steps = torch.arange(11, dtype=torch.int32, device=kernels.device)
        adam = AdamRule(normal(11, width), mean, square, steps, 0.9, 0.99, 1e-3, 0.05, 7)
        squares = [
            kernels.adam(adam, rows, normal(len(rows), width), factor, rate),
            kernels.adam(adam, rows, normal(len(rows), width), factor, None),
            kernels.adam(adam, rows, None, None, rate),
        ]
        named = {
            "SGD's centres": sgd.centers,
            "SGD's momentum": sgd.velocity,
            "Adam's centres": adam.centers,
            "Adam's means": mean,
            "Adam's squares": square,
            "Adam's steps": steps,
            "Adam's norms": torch.stack(squares),
        }
        results |= {f"{name} with {dtype} state": value for name, value in named.items()}
    return results
