"""The start-up check of fused kernels against the plain ones.

Triton compiles a kernel for each width and dtype, and apart for batches that 16 divides. The check
runs all that training will, so that a failure to compile also falls back on the plain kernels.
"""

import torch
from torch import Tensor

from recognition.head.kernels.plain import Kernels
from recognition.head.kernels.records import AdamRule, LossRule, SgdRule
from recognition.head.margins import ArcFace, CosFace


def check_against_plain(
    kernels: Kernels, width: int, dtype: torch.dtype, batch_sizes: tuple[int, ...] = (37, 48)
) -> None:
    """Raise if any kernel disagrees on a small problem. `dtype` is that of the products."""
    found = exercise(kernels, width, dtype, batch_sizes)
    for name, wanted in exercise(Kernels(kernels.device), width, dtype, batch_sizes).items():
        # A difference in the last bit of fp32 can move a 16-bit value by a whole step.
        tolerance = 2e-2 if "float16" in name else 1e-4
        wanted = wanted.detach().double()
        slack = 1e-2 * tolerance * float(wanted.nan_to_num().abs().max())
        if not torch.allclose(found[name].double(), wanted, tolerance, slack, equal_nan=True):
            raise ArithmeticError(f"{kernels.name} kernels disagree with plain PyTorch on {name}.")


def exercise(
    kernels: Kernels, width: int, dtype: torch.dtype, batch_sizes: tuple[int, ...]
) -> dict[str, Tensor]:
    """Every kernel's results, by name."""
    with torch.inference_mode(False), torch.enable_grad():
        problem = _Problem(kernels, width)
        results = problem.updates(torch.float32) | problem.updates(torch.bfloat16)
        for size in batch_sizes:
            named = problem.samples(size) | problem.losses(size) | problem.tiles(size, dtype)
            results |= {f"{name}, at batch {size}": value for name, value in named.items()}
    return results


class _Problem:
    """Seeded inputs of awkward sizes."""

    def __init__(self, kernels: Kernels, width: int) -> None:
        self._kernels, self._width = kernels, width
        self._generator = torch.Generator("cpu").manual_seed(0)
        self._rows = torch.tensor([0, 3, 4, 9, 10]).to(kernels.device)

    def samples(self, size: int) -> dict[str, Tensor]:
        kernels, width = self._kernels, self._width
        labels = torch.arange(size, device=kernels.device) % 11 - 1  # −1 is ignored, 9 is no class
        embeddings = self._normal(size, width) * (labels != 4)[:, None]
        directions, norms = kernels.unit_embeddings(embeddings.requires_grad_(), labels, -1, 9)
        upstream = self._normal(size, width), self._normal(size).double()
        (gradient,) = torch.autograd.grad((directions, norms), embeddings, upstream)
        results = {"directions": directions, "norms": norms}
        results["the embeddings' gradient"] = gradient.where((labels != 9)[:, None], 0)
        directions = self._normal(size, width)
        for count in (1, 3):
            found = kernels.targets(
                self._normal(5 * count, width), directions, labels, labels != 3, 2, count
            )
            results |= {f"targets' {name} among {count}": own for name, own in vars(found).items()}
        results["added samples"] = gradient = self._normal(5, width)
        kernels.add_samples(gradient, 2, *labels.sort(stable=True), directions, self._normal(size))
        draws = torch.randint(2**62, (300,), generator=self._generator, device="cpu")
        results["the stream"], results["its new classes"] = kernels.first_occurrences(
            labels + 190, draws.to(kernels.device), 199
        )
        of_terms, slopes = self._normal(3, size).double(), self._normal(size, width)
        gradients = kernels.sample_gradients(of_terms, slopes, directions, 30, 4.0)
        names = ("the directions' gradient", "the factors", "their magnitude")
        results |= {
            name: value for name, value in zip(names, gradients, strict=True) if value is not None
        }
        return results

    def losses(self, size: int) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        counted = self._normal(size) > -1
        shards = self._normal(3, 3, size).double().tanh()
        shards[0, 0] = shards[2, 0] = 0
        shards[:, 2] += 2
        margins = [
            ArcFace(straight_through=False),
            ArcFace(1, fallback=True, straight_through=False),
            ArcFace(),
            CosFace(),
        ]
        for number, margin in enumerate(margins):
            rule = LossRule(margin, 32.0, 1 - number / 8, 1, torch.float32)
            own, norms = shards[1].clone().requires_grad_(), self._normal(size).double().abs()
            found = self._kernels.batch_loss(own, shards, norms, counted, rule)
            (gradient,) = torch.autograd.grad(3 * found.mean, own)
            named = {**vars(found), "gradient": gradient}
            results |= {f"the {name} of margin {number}": value for name, value in named.items()}
        return results

    def tiles(self, size: int, dtype: torch.dtype) -> dict[str, Tensor]:
        kernels, width, count = self._kernels, self._width, 150
        weights, centers = self._normal(count, size), self._normal(count, width)
        results = {"a product": kernels.multiply(weights.T, centers)}
        results["a product of a wider matrix"] = kernels.multiply(centers.T, weights)

        units, rows = (
            torch.empty_like(centers, dtype=dtype),
            torch.arange(count, device=kernels.device),
        )
        kernels.unit_rows(centers, rows.flip(0), units)
        cosines, out = self._normal(count, size).tanh(), torch.empty_like(weights, dtype=dtype)
        cosines[5].fill_(-torch.inf)
        kernels.hide(cosines, torch.stack([cosines.argmax(0) + 3, rows[:1].expand(size)]), 3)
        peaks, sums = kernels.exponentiate(cosines, self._normal(size).clamp(max=1), 64, 2, out)
        named = {"unit rows": units, "exponentials": out, "peaks": peaks, "sums": sums}

        # Most samples lie on the centre that is hidden from them, so a missed one would show.
        hidden, out = torch.arange(size, device=kernels.device) * 7 - 1, torch.empty_like(out)
        directions, lowest = units[hidden % count], torch.full_like(peaks, -0.5)
        peaks, sums = kernels.exponentiate_product(
            units, directions, hidden + 5, 5, lowest, 8, 2, out
        )
        named |= {"fused exponentials": out, "fused peaks": peaks, "fused sums": sums}
        return results | {f"{name} in {dtype}": value for name, value in named.items()}

    def updates(self, dtype: torch.dtype) -> dict[str, Tensor]:
        kernels, rows, shape = self._kernels, self._rows, (11, self._width)
        factor, rate = self._normal().abs() + 0.5, self._normal().abs() + 0.1
        sgd = SgdRule(self._normal(*shape), self._normal(*shape).to(dtype), 0.1, 0.9, 0.05, 7)
        mean, square = self._normal(*shape).to(dtype), (self._normal(*shape).abs() + 0.1).to(dtype)
        steps = torch.arange(11, dtype=torch.int32, device=kernels.device)
        adam = AdamRule(self._normal(*shape), mean, square, steps, 0.9, 0.99, 1e-3, 0.05, 7)
        for skip in (torch.ones_like(rate), None):
            sgd.skip = adam.skip = skip
            gradients = self._normal(3, len(rows), self._width)
            kernels.sgd(sgd, rows, gradients[0].clone(), factor)
            squares = [
                kernels.adam(adam, rows, gradients[1].clone(), factor, rate),
                kernels.adam(adam, rows, gradients[2].clone(), factor, None),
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
        return {f"{name} with {dtype} state": value for name, value in named.items()}

    def _normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self._kernels.device)
