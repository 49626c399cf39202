"""The walk over a batch's sampled centres, a tile at a time, and the gradients that follow.

For a sample with unit embedding x ("direction"), scale s and target logit t after the margin:

    loss = log(1 + Z · exp(s · (p − t)))        Z = Σⱼ exp(s · (x·wⱼ − p))        p = maxⱼ x·wⱼ

j runs over the sampled negatives, whose unit centres are wⱼ. The walk finds each sample's "peak" p,
its "sum" Z, and the "slope" ∂Z/∂x = s · Σⱼ eⱼ wⱼ, where eⱼ is the j-th exponential of Z. A tile's
exponentials are relative to the highest cosine so far, and are rescaled once the peak is known.

Tiles are (rows, B). Forward takes two matrix products: the cosines and the slopes. The third,
∂loss/∂wⱼ = s · Σ over the samples of (∂loss/∂Z) eⱼ x, waits until the optimizer asks for a tile.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from recognition.head.kernels import Kernels
from recognition.head.kernels.plain import floored_norms
from recognition.head.negatives import NegativeRules
from recognition.head.softmax import NO_PEAK

# Exponentials are at most 1. Multiplied by this "headroom", even 4e-12 survives in fp16.
_FP16_HEADROOM = 2.0**14


@dataclass
class Targets:
    """Each sample's own centre, where this rank holds it."""

    owned: Tensor  # (B,)
    rows: Tensor  # (B,): the nearest sub-centre's row in this shard; any row if not owned
    directions: Tensor  # (B, D) unit centres; zero if not owned
    cosines: Tensor  # (B,) in fp64; zero if not owned

    @staticmethod
    def find(
        centers: Tensor, directions: Tensor, classes: Tensor, owned: Tensor, sub_centers: int
    ) -> "Targets":
        samples = torch.arange(len(classes), device=classes.device)
        rows = classes.where(owned, 0)[:, None] * sub_centers
        rows = rows + torch.arange(sub_centers, device=classes.device)
        units = centers[rows].double()
        units /= floored_norms(units)
        cosines, nearest = (directions.double()[:, None] @ units.mT).squeeze(1).max(1)
        units = units.to(centers.dtype)[samples, nearest].masked_fill_(~owned[:, None], 0)
        return Targets(owned, rows[samples, nearest], units, cosines.where(owned, 0))


class Walk:
    """One global batch against the ascending `rows` of this rank's `centers`."""

    def __init__(
        self,
        centers: Tensor,
        rows: Tensor,
        directions: Tensor,
        targets: Targets,
        rules: NegativeRules,
        *,
        sub_centers: int,
        scale: float,
        tile_rows: int,
        product_dtype: torch.dtype,
        kernels: Kernels,
    ) -> None:
        self.centers, self.rows, self.targets = centers, rows, targets
        self.directions, self.scale, self.tile_rows = directions, scale, tile_rows
        self.product_dtype, self.kernels = product_dtype, kernels
        self.headroom = _FP16_HEADROOM if product_dtype == torch.float16 else 1.0
        # Each target's place in `rows`, or a place before all tiles.
        self.target_places = torch.searchsorted(rows, targets.rows).where(targets.owned, -1)
        # The exponentials of the first tiles, where there is memory to keep them: (rows, B).
        self.kept: Tensor | None = None
        self._rules = rules
        self._operand = directions.to(product_dtype)
        first_places = self.target_places // sub_centers * sub_centers
        self._masked = first_places + torch.arange(sub_centers, device=rows.device)[:, None]
        # The peaks after each tile. Many small tensors would fragment a CPU's heap.
        self.tile_peaks = directions.new_empty((-(-len(rows) // tile_rows), len(directions)))

    def run(self, with_slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The peaks and sums of `SoftmaxTerms`, and d sums / d directions (B, D) if asked for."""
        peaks = self.directions.new_full((len(self.directions),), NO_PEAK)
        tile_sums = torch.empty_like(self.tile_peaks)
        slopes = torch.zeros_like(self.directions)
        buffer = self._units_buffer(min(self.tile_rows, len(self.rows)))
        for tile, masks in enumerate(self._target_masks(0, len(self.rows))):
            start = tile * self.tile_rows
            stop = min(start + self.tile_rows, len(self.rows))
            units = buffer[: stop - start]
            weights, raised, tile_sums[tile] = self._exponentials(
                start, units, masks, peaks, self._kept(start, stop)
            )
            if with_slopes:
                # What is summed so far is relative to the old peaks.
                shrink = self.flushed((peaks - raised).mul_(self.scale).exp_())
                slopes = self.multiply(weights.T, units, stop - start).addcmul_(
                    slopes, shrink[:, None]
                )
            self.tile_peaks[tile] = peaks = raised
        sums = (tile_sums * self.to_final_peak()).sum(0, dtype=torch.float64)
        return peaks, sums / self.headroom, slopes.mul_(self.scale / self.headroom)

    def to_final_peak(self) -> Tensor:
        """(tiles, B): the factors that make all tiles' exponentials relative to one peak."""
        return torch.exp(self.scale * (self.tile_peaks - self.tile_peaks[-1]))

    def weights(self, start: int, stop: int) -> Tensor:
        """The exponentials of a part of one tile, relative to that tile's peaks."""
        if (kept := self._kept(start, stop)) is not None:
            return kept
        peaks, units = self.tile_peaks[start // self.tile_rows], self._units_buffer(stop - start)
        (masks,) = self._target_masks(start, stop)
        weights, raised, _ = self._exponentials(start, units, masks, peaks, None)
        if stop - start < self.tile_rows:  # Another shape may round up, past a peak.
            weights *= torch.exp(self.scale * (raised - peaks))
        return weights

    def multiply(self, left: Tensor, right: Tensor, rows: int) -> Tensor:
        # With a whole tile before it, the last has the same size at nearly every step.
        last = len(self.rows) % self.tile_rows if len(self.rows) > self.tile_rows else None
        return self.kernels.multiply(left, right, recurring=rows in (self.tile_rows, last))

    @staticmethod
    def flushed(factors: Tensor) -> Tensor:
        """Zero what cannot matter beside 1. Its products would be denormal, and slow on a CPU."""
        return functional.hardshrink(factors, torch.finfo(factors.dtype).tiny ** (1 / 3))

    def _kept(self, start: int, stop: int) -> Tensor | None:
        return None if self.kept is None or stop > len(self.kept) else self.kept[start:stop]

    def _units_buffer(self, rows: int) -> Tensor:
        return self._operand.new_empty((rows, self.centers.shape[1]))

    def _target_masks(self, first: int, end: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each tile from row `first` to `end`: where to add −inf or 0 to hide the targets."""
        starts = torch.arange(first, end, self.tile_rows, device=self.rows.device)[:, None, None]
        places = self._masked - starts
        inside = places.clamp(0, self.tile_rows - 1).minimum(end - 1 - starts)
        masks = torch.where(inside == places, -torch.inf, 0.0).to(self.directions.dtype)
        return zip(inside, masks, strict=True)

    def _exponentials(
        self,
        start: int,
        units: Tensor,
        masks: tuple[Tensor, Tensor],
        peaks: Tensor,
        out: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fill `units` from row `start` on. Return exponentials × slopes, new peaks and sums."""
        self.kernels.unit_rows(self.centers, self.rows[start : start + len(units)], units)
        values, slopes = self._rules(self.multiply(units, self._operand.T, len(units)))
        values.scatter_add_(0, *masks)
        if out is None:
            same = values.dtype == self.product_dtype
            out = values if same else torch.empty_like(values, dtype=self.product_dtype)
        peaks, sums = self.kernels.exponentiate(
            values, peaks, self.scale, math.log(self.headroom), out
        )
        return out if slopes is None else out.mul_(slopes), peaks, sums


class WalkGradient:
    """The gradient of one backward pass for the unit centres, formed on demand."""

    def __init__(self, walk: Walk, of_sums: Tensor, of_target_cosines: Tensor) -> None:
        self.walk = walk
        self._of_sums = of_sums * walk.scale
        self._of_targets = of_target_cosines

    @property
    def magnitude(self) -> Tensor:
        """The largest factor on any sample."""
        least = self._of_sums.new_full((1,), 1e-30)
        return torch.cat([self._of_sums, self._of_targets, least]).abs().amax()

    def prepare(self, unit: Tensor) -> None:
        """Divide the per-sample factors by `unit`: near 1 they are exact enough in fp16."""
        walk, dtype = self.walk, self.walk.directions.dtype
        factors = (self._of_sums * (walk.headroom / unit)).to(dtype)
        self._tile_factors = walk.flushed(factors * walk.to_final_peak())[:, :, None]
        self._places, order = walk.target_places.sort(stable=True)
        factors = walk.flushed((self._of_targets * walk.headroom**2 / unit).to(dtype))
        self._of_target_rows = walk.directions[order].mul_(factors[order, None])
        # Reading them from a GPU would wait for it.
        self._known_places = self._places.tolist() if self._places.is_cpu else None

    def part(self, start: int, stop: int) -> Tensor:
        """The gradient for `walk.rows[start:stop]`, (stop − start, D), times headroom² / `unit`."""
        walk, pieces = self.walk, []
        next_tile = start - start % walk.tile_rows + walk.tile_rows
        edges = [start, *range(next_tile, stop, walk.tile_rows), stop]
        for low, high in pairwise(edges):
            scaled = walk.directions * self._tile_factors[low // walk.tile_rows]
            weights = walk.weights(low, high)
            pieces.append(walk.multiply(weights, scaled.to(walk.product_dtype), high - low))
        gradient = pieces[0] if len(pieces) == 1 else torch.cat(pieces)

        if self._known_places is not None:
            hits = slice(*(bisect_left(self._known_places, edge) for edge in (start, stop)))
            return gradient.index_add_(0, self._places[hits] - start, self._of_target_rows[hits])
        places = self._places - start
        inside = places.clamp(0, stop - start - 1)
        return gradient.index_add_(0, inside, self._of_target_rows * (inside == places)[:, None])
