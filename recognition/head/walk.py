"""The walk over a batch's sampled centres, a tile at a time, and the gradients that follow.

Tiles are (rows, B). Forward takes two products: the cosines, and the embeddings' gradient up to a
factor a sample. The third, the centres' gradient, waits until the optimizer asks for a tile.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from recognition.head.kernels import Kernels
from recognition.head.negatives import NegativeRules
from recognition.head.softmax import NO_PEAK

# Exponentials are at most 1. Lifted by this, fp16 still holds those of 4e-12.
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
        units = functional.normalize(centers[rows].double(), dim=2)
        cosines, nearest = torch.bmm(units, directions.double()[:, :, None]).squeeze(2).max(1)
        units = units[samples, nearest].to(centers.dtype).masked_fill_(~owned[:, None], 0)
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
        self._tile_peaks: list[Tensor] = []

    def run(self, with_slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The peaks and sums of `SoftmaxTerms`, and d sums / d directions (B, D) if asked for."""
        peaks = self.directions.new_full((len(self.directions),), NO_PEAK)
        sums = torch.zeros_like(peaks, dtype=torch.float64)
        slopes = torch.zeros_like(self.directions)
        buffer = self._units_buffer(min(self.tile_rows, len(self.rows)))
        for start in range(0, len(self.rows), self.tile_rows):
            stop = min(start + self.tile_rows, len(self.rows))
            units = buffer[: stop - start]
            kept = self._kept(start, stop)
            weights, raised, tile_sums = self._exponentials(start, units, peaks, kept)
            # What is summed so far is relative to the old peaks.
            shrink = self.flushed(torch.exp(self.scale * (peaks - raised)))
            sums = torch.addcmul(tile_sums.double(), sums, shrink)
            if with_slopes:
                slopes = self.multiply(weights.T, units, len(units)).addcmul_(
                    slopes, shrink[:, None]
                )
            peaks = raised
            self._tile_peaks.append(peaks)
        return peaks, sums / self.headroom, slopes.mul_(self.scale / self.headroom)

    def weights(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """For a part of one tile: its exponentials, and each sample's factor to the final peak."""
        peaks = self._tile_peaks[start // self.tile_rows]
        weights = self._kept(start, stop)
        if weights is None:
            units = self._units_buffer(stop - start)
            weights, peaks, _ = self._exponentials(start, units, peaks, None)
        return weights, torch.exp(self.scale * (peaks - self._tile_peaks[-1]))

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
        self.kernels.unit_rows(self.centers, self.rows[start : start + len(units)], units)
        values, slopes = self._rules(self.multiply(units, self._operand.T, len(units)))
        places = self._masked - start
        inside = places.clamp(0, len(units) - 1)
        masks = torch.where(inside == places, -torch.inf, 0.0).to(values.dtype)
        values.scatter_add_(0, inside, masks)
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
        """Make `part` count in `unit`s. Factors near 1 suit fp16, and avoid denormals."""
        walk, dtype = self.walk, self.walk.directions.dtype
        self._factors = (self._of_sums * (walk.headroom / unit)).to(dtype)
        self._target_factors = walk.flushed((self._of_targets * walk.headroom**2 / unit).to(dtype))

    def part(self, start: int, stop: int) -> Tensor:
        """For `walk.rows[start:stop]`: (stop − start, D), in units of `unit` / headroom²."""
        walk, pieces = self.walk, []
        next_tile = start - start % walk.tile_rows + walk.tile_rows
        edges = [start, *range(next_tile, stop, walk.tile_rows), stop]
        for low, high in pairwise(edges):
            weights, to_final_peak = walk.weights(low, high)
            scaled = walk.directions * walk.flushed(self._factors * to_final_peak)[:, None]
            pieces.append(walk.multiply(weights, scaled.to(walk.product_dtype), high - low))
        gradient = pieces[0] if len(pieces) == 1 else torch.cat(pieces)

        places = walk.target_places - start
        inside = places.clamp(0, stop - start - 1)
        factors, directions = self._target_factors * (inside == places), walk.directions
        if places.device.type == "cpu":  # On a GPU, selecting would wait for the device.
            hits = factors.nonzero().squeeze(1)
            inside, factors, directions = inside[hits], factors[hits], directions[hits]
        return gradient.index_add_(0, inside, directions * factors[:, None])
