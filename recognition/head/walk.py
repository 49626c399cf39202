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
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from recognition.head.kernels import Kernels, Targets
from recognition.head.margins import NegativeRules
from recognition.head.softmax import NO_PEAK

# Exponentials are at most 1. Multiplied by this "headroom", even 4e-12 survives in fp16.
_FP16_HEADROOM = 2.0**14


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
        # Each target's place in `rows`, or their number if another rank holds it.
        self.target_places = torch.searchsorted(rows, targets.rows)
        # The exponentials of the first tiles, where there is memory to keep them: (rows, B).
        self.kept: Tensor | None = None
        self._rules = rules
        self._operand = directions.to(product_dtype)
        # (sub_centers, B): the places of each sample's own class, which are no negatives.
        self._hidden = self.target_places[None]
        if sub_centers > 1:
            first_places = self._hidden // sub_centers * sub_centers
            self._hidden = first_places + torch.arange(sub_centers, device=rows.device)[:, None]
        # The peaks after each tile. Many small tensors would fragment a CPU's heap.
        self.tile_peaks = directions.new_empty((-(-len(rows) // tile_rows), len(directions)))

    def run(self, with_slopes: bool) -> tuple[Tensor, Tensor | None]:
        """This shard's `SoftmaxTerms` (3, B), and Σⱼ eⱼ wⱼ (B, D) with headroom if asked for."""
        peaks = self.directions.new_full((len(self.directions),), NO_PEAK)
        buffer = self._units_buffer(min(self.tile_rows, len(self.rows)))
        sums = slopes = None
        for tile, start in enumerate(range(0, len(self.rows), self.tile_rows)):
            units = buffer[: len(self.rows) - start]
            kept = self._kept(start, start + len(units))
            weights, raised, own_sums = self._exponentials(start, units, peaks, kept)
            own_slopes = self.multiply(weights.T, units, len(units)) if with_slopes else None
            if sums is not None:
                # What is summed so far is relative to the old peaks.
                shrink = self.flushed((peaks - raised).mul_(self.scale).exp_())
                own_sums = own_sums.double().addcmul_(sums.double(), shrink)
                if own_slopes is not None and slopes is not None:
                    own_slopes.addcmul_(slopes, shrink[:, None])
            sums, slopes, peaks = own_sums, own_slopes, raised
            if len(self.tile_peaks) > 1:
                self.tile_peaks[tile] = peaks
            else:
                self.tile_peaks = peaks[None]
        assert sums is not None
        terms = peaks.new_empty((3, len(peaks)), dtype=torch.float64)
        terms[0], terms[1] = self.targets.cosines, peaks
        torch.div(sums, self.headroom, out=terms[2])
        return terms, slopes

    def at_final_peak(self, factors: Tensor) -> Tensor:
        """(tiles, B): `factors` (B,) for exponentials that are relative to each tile's peaks."""
        if len(self.tile_peaks) == 1:
            return factors[None]
        return self.flushed(
            factors * torch.exp(self.scale * (self.tile_peaks - self.tile_peaks[-1]))
        )

    def weights(self, start: int, stop: int) -> Tensor:
        """The exponentials of a part of one tile, relative to that tile's peaks."""
        if (kept := self._kept(start, stop)) is not None:
            return kept
        peaks, units = self.tile_peaks[start // self.tile_rows], self._units_buffer(stop - start)
        weights, raised, _ = self._exponentials(start, units, peaks, None)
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

    def _exponentials(
        self, start: int, units: Tensor, peaks: Tensor, out: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fill `units` from row `start` on. Return exponentials × slopes, new peaks and sums."""
        kernels, dtype = self.kernels, self.product_dtype
        kernels.unit_rows(self.centers, self.rows[start : start + len(units)], units)
        numbers = self.scale, math.log(self.headroom)
        if self._rules.change_nothing and dtype in kernels.fused_product_dtypes:
            out = units.new_empty((len(units), len(peaks))) if out is None else out
            return out, *kernels.exponentiate_product(
                units, self._operand, self._hidden[0], start, peaks, *numbers, out
            )
        values, slopes = self._rules(self.multiply(units, self._operand.T, len(units)))
        if out is None:
            out = values if values.dtype == dtype else torch.empty_like(values, dtype=dtype)
        values = kernels.hide(values, self._hidden, start)
        peaks, sums = kernels.exponentiate(values, peaks, *numbers, out)
        return out if slopes is None else out.mul_(slopes), peaks, sums


class WalkGradient:
    """The gradient of one backward pass for the unit centres, formed on demand."""

    def __init__(self, walk: Walk, factors: Tensor, magnitude: Tensor) -> None:
        """`factors` and `magnitude` are those of `Kernels.sample_gradients`."""
        self.walk, self._factors, self.magnitude = walk, factors, magnitude

    def prepare(self, unit: Tensor) -> None:
        """Divide the per-sample factors by `unit`, the largest magnitude among a step's passes."""
        walk = self.walk
        factors = torch.empty_like(self._factors, dtype=walk.directions.dtype)
        self._of_targets, of_sums = walk.flushed(torch.div(self._factors, unit, out=factors))
        self._tile_factors = walk.at_final_peak(of_sums)[:, :, None]
        self._places, self._samples = walk.target_places.sort(stable=True)

    def part(self, start: int, stop: int) -> Tensor:
        """The gradient for `walk.rows[start:stop]`, (stop − start, D), times headroom / `unit`."""
        walk, pieces = self.walk, []
        next_tile = start - start % walk.tile_rows + walk.tile_rows
        edges = [start, *range(next_tile, stop, walk.tile_rows), stop]
        for low, high in pairwise(edges):
            scaled = torch.empty_like(walk.directions, dtype=walk.product_dtype)
            torch.mul(walk.directions, self._tile_factors[low // walk.tile_rows], out=scaled)
            pieces.append(walk.multiply(walk.weights(low, high), scaled, high - low))
        gradient = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        walk.kernels.add_samples(
            gradient, start, self._places, self._samples, walk.directions, self._of_targets
        )
        return gradient
