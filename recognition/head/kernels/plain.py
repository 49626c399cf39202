"""The kernels' interface, written in plain PyTorch. It is also the fused kernels' reference."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from recognition.head.kernels.records import (
    AdamRule,
    BatchLoss,
    LossRule,
    SgdRule,
    Targets,
    multiply,
)
from recognition.head.softmax import SoftmaxTerms

SMALLEST_NORM = 1e-12


def smallest_exponent(dtype: torch.dtype) -> float:
    """Exponentials below this are flushed to zero, so that no product with them is denormal."""
    return math.log(torch.finfo(dtype).tiny) / 2


class Kernels:
    """`rows` are distinct int64 indices, T of them, and every tensor is contiguous.

    In an update, `gradient` (T, D) × `factor` (a scalar tensor) is for the unit centres. The kernel
    takes it through the normalisation.
    """

    name = "plain"
    fused_product_dtypes: tuple[torch.dtype, ...] = ()  # where `exponentiate_product` pays

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def tile_rows(self, batch_size: int) -> int:
        """A CPU's tile stays in its cache. A GPU's has up to 256 MiB of cosines."""
        if self.device.type == "cpu":
            # Each tile also makes two passes over the embeddings, which tell at a large batch.
            return 1024 if batch_size < 512 else 2048
        return 1024 * min(max(2**16 // max(1, batch_size), 1), 64)

    def multiply(self, left: Tensor, right: Tensor, *, recurring: bool = True) -> Tensor:
        """As `products.multiply`. The result is contiguous if `left` is."""
        return multiply(left, right, recurring=recurring)

    def unit_embeddings(
        self, embeddings: Tensor, labels: Tensor, ignore_index: int, num_classes: int
    ) -> tuple[Tensor, Tensor]:
        """Directions (N, D) and fp64 norms (N,), both with gradients.

        They are zero for an ignored sample, and NaN for a label that is no class.
        """
        ignored = (labels == ignore_index)[:, None]
        embeddings = embeddings.masked_fill(ignored, 0)
        norms = torch.linalg.vector_norm(embeddings, dim=1, keepdim=True)
        directions = (embeddings / norms.where(norms != 0, 1.0)).masked_fill(norms == 0, 0)
        norms = norms.where(
            ignored | (labels == labels.clamp(0, num_classes - 1))[:, None], torch.nan
        )
        # A norm that overflows would give a zero direction, and hide that training has diverged.
        return directions + 0 * norms.detach(), norms[:, 0].double()

    def targets(
        self,
        centers: Tensor,
        directions: Tensor,
        labels: Tensor,
        counted: Tensor,
        first_class: int,
        sub_centers: int,
    ) -> Targets:
        classes, count = labels - first_class, len(centers) // sub_centers
        held = counted & (classes >= 0) & (classes < count)
        samples = torch.arange(len(classes), device=classes.device)
        rows = classes.where(held, 0)[:, None] * sub_centers
        rows = rows + torch.arange(sub_centers, device=classes.device)
        units = centers[rows].double()
        units /= floored_norms(units)
        cosines, nearest = (directions.double()[:, None] @ units.mT).squeeze(1).max(1)
        units = units.to(centers.dtype)[samples, nearest].masked_fill_(~held[:, None], 0)
        rows = rows[samples, nearest].where(held, len(centers))
        return Targets(classes.where(held, count), rows, units, cosines.where(held, 0))

    def batch_loss(
        self, own: Tensor, shards: Tensor, norms: Tensor, counted: Tensor, rule: LossRule
    ) -> BatchLoss:
        """From this rank's softmax terms (3, B) and those of all ranks (ranks, 3, B)."""
        terms = SoftmaxTerms.joined(own, shards, rule.rank, rule.scale)
        cosines = terms.target_cosines
        logits = rule.margin(cosines, norms)
        if rule.strength < 1:
            logits = torch.lerp(cosines, logits, rule.strength)
        losses = terms.losses(logits, rule.scale)
        shares = counted.double() / counted.sum().clamp(min=1)
        mean = ((losses + rule.margin.penalty(norms)) * shares).sum().to(rule.dtype)
        figures = torch.stack([(cosines > terms.peaks).double(), cosines, norms]).detach()
        return BatchLoss(mean, (figures * shares).sum(1), logits.detach(), losses.detach())

    def first_occurrences(
        self, positives: Tensor, draws: Tensor, num_classes: int
    ) -> tuple[Tensor, Tensor]:
        """The stream of `positives` and then `draws` % `num_classes`, and where a class is new."""
        stream = torch.cat([positives, draws % num_classes])
        order = torch.arange(len(stream), dtype=torch.int32, device=positives.device)
        # Left uninitialised: only the stream's entries are written and read.
        first_seen = order.new_empty(num_classes + 1)
        first_seen.scatter_reduce_(0, stream, order, "amin", include_self=False)
        first_seen[num_classes:].fill_(-1)
        return stream, first_seen[stream] == order

    def sample_gradients(
        self, of_terms: Tensor, slopes: Tensor | None, units: Tensor, scale: float, headroom: float
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Take the gradient for the softmax terms (3, B) back through a walk.

        Return that for the directions, if there are `slopes`; the factors (2, B) on the targets'
        `units` and on the exponentials; and a scalar that divides them into fp16's range.
        """
        factors = torch.stack([of_terms[0], of_terms[2] * scale])
        never_zero = functional.pad(factors.flatten(), (0, 1), value=1e-30)
        magnitude = torch.linalg.vector_norm(never_zero, math.inf) / headroom
        factors[0] *= headroom  # The exponentials have one of their own, which targets must match.
        if slopes is None:
            return None, factors, magnitude
        of_targets, _, of_sums = of_terms.to(slopes.dtype)[:, :, None]
        of_directions = (slopes * (scale / headroom)).mul_(of_sums).addcmul_(units, of_targets)
        return of_directions, factors, magnitude

    def unit_rows(self, centers: Tensor, rows: Tensor, out: Tensor) -> None:
        """Write the rows, normalised, into `out` (T, D)."""
        chosen = centers.index_select(0, rows)
        torch.div(chosen, floored_norms(chosen), out=out)

    def hide(self, cosines: Tensor, places: Tensor, start: int) -> Tensor:
        """Put −inf at each sample's `places` (K, B), in a tile whose first row is at `start`."""
        places = places - start
        inside = places.clamp(0, len(cosines) - 1)
        masks = torch.zeros_like(places, dtype=cosines.dtype)
        return cosines.scatter_add_(0, inside, masks.masked_fill_(inside == places, -torch.inf))

    def exponentiate(
        self, cosines: Tensor, peaks: Tensor, scale: float, offset: float, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Raise `peaks` (B,) to the maxima of `cosines` (T, B), which may be overwritten.

        Write exp(scale · (cosine − peak) + offset) into `out`. Return the new peaks, and the sums.
        """
        peaks = torch.maximum(peaks, cosines.amax(0))
        exponents = cosines.sub_(peaks).mul_(scale).add_(offset)
        lowest = smallest_exponent(cosines.dtype)
        # exp is slow where it underflows, so clamp just below the limit and flush afterwards.
        exponentials = exponents.clamp_(min=lowest - 1).exp_()
        functional.threshold(exponentials, math.exp(lowest), 0.0, inplace=True)
        out.copy_(exponentials)
        return peaks, exponentials.sum(0)

    def exponentiate_product(
        self,
        units: Tensor,
        directions: Tensor,
        hidden: Tensor,
        start: int,
        peaks: Tensor,
        scale: float,
        offset: float,
        out: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """`exponentiate` for units · directionsᵀ, after `hide` for the places `hidden` (B,)."""
        cosines = self.hide(self.multiply(units, directions.T), hidden[None], start)
        return self.exponentiate(cosines, peaks, scale, offset, out)

    def add_samples(
        self,
        gradient: Tensor,
        start: int,
        places: Tensor,
        samples: Tensor,
        directions: Tensor,
        factors: Tensor,
    ) -> None:
        """Add each of `samples`' direction × factor to the row at its place − `start`, if any.

        `places` ascend, and may repeat.
        """
        places = places - start
        if places.is_cpu:  # Reading them from a GPU would wait for it.
            hits = slice(*places.numpy().searchsorted([0, len(gradient)]))
            places, samples = places[hits], samples[hits]
        inside = places.clamp(0, len(gradient) - 1)
        factors = factors[samples].where(inside == places, 0)
        gradient.index_add_(0, inside, directions.index_select(0, samples).mul_(factors[:, None]))

    def sgd(self, rule: SgdRule, rows: Tensor, gradient: Tensor, factor: Tensor) -> None:
        weights = rule.centers.index_select(0, rows)
        velocity = _through_norm(gradient, factor, weights).add_(weights, alpha=rule.weight_decay)
        velocity.add_(rule.velocity.index_select(0, rows), alpha=rule.momentum)
        _store(rule.velocity, rows, velocity, rule.seed, rule.skip)
        _store(rule.centers, rows, weights.sub_(velocity, alpha=rule.lr), rule.seed, rule.skip)

    def adam(
        self,
        rule: AdamRule,
        rows: Tensor,
        gradient: Tensor | None,
        factor: Tensor | None,
        rate: Tensor | None,
    ) -> Tensor:
        """Advance the moments if `gradient` is given, and take the step if `rate` is.

        Return each row's squared norms of weight and update, (T, 2).
        """
        weights = rule.centers.index_select(0, rows)
        mean = rule.mean.index_select(0, rows).to(weights.dtype)
        square = rule.square.index_select(0, rows).to(weights.dtype)
        if gradient is not None and factor is not None:
            gradient = _through_norm(gradient, factor, weights)
            mean.lerp_(gradient, 1 - rule.beta1)
            square.mul_(rule.beta2).addcmul_(gradient, gradient, value=1 - rule.beta2)
            _store(rule.mean, rows, mean, rule.seed, rule.skip)
            _store(rule.square, rows, square, ~rule.seed, rule.skip)
            rule.count_step(rows)
        steps = rule.steps[rows, None].double()
        mean /= (1 - rule.beta1**steps).to(mean.dtype)
        square /= (1 - rule.beta2**steps).to(mean.dtype)
        update = mean.div_(square.sqrt_().add_(rule.eps)).add_(weights, alpha=rule.weight_decay)
        norms = [torch.linalg.vector_norm(values, dim=1) for values in (weights, update)]
        if rate is not None:
            _store(rule.centers, rows, weights.addcmul_(update, rate, value=-1), 0, rule.skip)
        return torch.stack(norms, dim=1).square_()


def floored_norms(weights: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weights, dim=-1, keepdim=True).clamp_(min=SMALLEST_NORM)


def _through_norm(gradient: Tensor, factor: Tensor, weights: Tensor) -> Tensor:
    """From the gradient for w/‖w‖ to that for w: drop the part along w, and divide by ‖w‖."""
    norms = floored_norms(weights)
    along = torch.linalg.vecdot(gradient, weights)[:, None] / norms.square()
    return torch.addcmul(gradient, weights, along, value=-1).mul_(factor / norms)


def _store(state: Tensor, rows: Tensor, values: Tensor, seed: int, skip: Tensor | None) -> None:
    if state.dtype == torch.bfloat16:
        # Noise added to the 16 bits that bf16 drops makes the rounding unbiased.
        width = state.shape[1]
        noise = rows[:, None] * width + torch.arange(width, device=rows.device)
        noise = noise.int().add_(seed).mul_(0x2C1B3C6D)
        noise = noise.bitwise_xor_((noise >> 15) & 0x1FFFF).mul_(0x297A2D39)
        bits = values.float().view(torch.int32) + ((noise >> 16) & 0xFFFF)
        values = (bits >> 16).short().view(torch.bfloat16)
    if skip is not None:
        values = values.where(skip == 0, state.index_select(0, rows))
    state.index_copy_(0, rows, values)
