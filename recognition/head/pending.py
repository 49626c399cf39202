"""What backward records for the centres, until their optimizer's step uses it."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from recognition.head.centers import large_zeros
from recognition.head.walk import Walk, WalkGradient


class PendingGradient:
    """The sum of the backward passes since the last step. No (sampled rows, D) tensor holds it.

    `proxy` is the centre optimizer's one parameter. Each pass adds 1 to its gradient, or NaN, so
    what a GradScaler does to that gradient tells the step what to do to the real one.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.proxy: Tensor | None = None
        self.passes: list[WalkGradient] = []
        self._borrowers: weakref.WeakKeyDictionary[Walk, Tensor] = weakref.WeakKeyDictionary()
        self._spare: list[Tensor] = []

    def __reduce__(self) -> tuple[type, tuple[int]]:
        # A copy of a head has no optimizer yet.
        return PendingGradient, (self.budget_bytes,)

    def lend_memory(self, walk: Walk) -> None:
        """Let a walk keep as many tiles as the budget still allows. The rest are recomputed."""
        samples, dtype, device = len(walk.directions), walk.product_dtype, walk.rows.device
        free = self.budget_bytes - sum(buffer.nbytes for buffer in self._borrowers.values())
        rows = min(len(walk.rows), free // max(1, samples * dtype.itemsize))
        if rows < len(walk.rows):
            rows -= rows % walk.tile_rows
        if rows <= 0:
            return
        # Reused, because fresh pages cost a CPU about as much as filling them.
        buffer = self._spare.pop(0) if self._spare else None
        wanted = ((rows, samples), dtype, device)
        if buffer is None or (buffer.shape, buffer.dtype, buffer.device) != wanted:
            self._spare.clear()
            del buffer
            buffer = large_zeros(*wanted)
        walk.kept = self._borrowers[walk] = buffer

    def clear(self) -> None:
        for walk in (recorded.walk for recorded in self.passes):
            if walk.kept is not None:
                self._spare.append(self._borrowers.pop(walk))
                walk.kept = None
        self.passes.clear()

    def tiles(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """(rows, gradient, factor): gradient × factor is for those rows' unit centres.

        Each row comes once, and may be updated before the next tile is asked for.
        """
        assert self.proxy is not None
        assert self.proxy.grad is not None
        first = self.passes[0].walk
        unit = torch.stack([recorded.magnitude for recorded in self.passes]).amax()
        for recorded in self.passes:
            recorded.prepare(unit)
        unscale = self.proxy.grad.double() / len(self.passes)
        factor = (unit * unscale / first.headroom**2).to(first.centers.dtype)
        for rows, gradient in self._tiles_of_same_rows() or self._tiles_of_union():
            yield rows, gradient, factor

    def _tiles_of_same_rows(self) -> Iterator[tuple[Tensor, Tensor]] | None:
        first, *others = self.passes
        rows, size = first.walk.rows, first.walk.tile_rows
        if others and any(len(other.walk.rows) < len(first.walk.centers) for other in self.passes):
            return None

        def summed(start: int, stop: int) -> tuple[Tensor, Tensor]:
            gradient = first.part(start, stop)
            for other in others:
                gradient += other.part(start, stop)
            return rows[start:stop], gradient

        return (summed(start, min(start + size, len(rows))) for start in range(0, len(rows), size))

    def _tiles_of_union(self) -> Iterator[tuple[Tensor, Tensor]]:
        walks = [recorded.walk for recorded in self.passes]
        centers, size = walks[0].centers, walks[0].tile_rows
        union, places = torch.cat([walk.rows for walk in walks]).unique(return_inverse=True)
        places_of = places.split([len(walk.rows) for walk in walks])
        starts = torch.arange(0, len(union) + size, size, device=union.device)
        edges_of = torch.stack([torch.searchsorted(own, starts) for own in places_of]).tolist()
        for tile, rows in enumerate(union.split(size)):
            gradient = centers.new_zeros((len(rows), centers.shape[1]))
            for recorded, own, edges in zip(self.passes, places_of, edges_of, strict=True):
                start, stop = edges[tile : tile + 2]
                if stop > start:
                    gradient.index_add_(
                        0, own[start:stop] - tile * size, recorded.part(start, stop)
                    )
            yield rows, gradient


class RecordedWalk(torch.autograd.Function):
    """Runs a walk. Backward returns the embeddings' gradient, and only records the centres'."""

    @staticmethod
    def forward(
        ctx: Any,
        directions: Tensor,
        proxy: Tensor | None,
        walk: Walk,
        pending: PendingGradient | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        peaks, sums, slopes = walk.run(with_slopes=directions.requires_grad)
        ctx.walk, ctx.pending = walk, pending
        ctx.save_for_backward(slopes)
        peaks = peaks.clone()
        ctx.mark_non_differentiable(peaks)
        return walk.targets.cosines.clone(), peaks, sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, of_targets: Tensor, _: Tensor, of_sums: Tensor
    ) -> tuple[Tensor | None, Tensor | None, None, None]:
        walk, pending, (slopes,) = ctx.walk, ctx.pending, ctx.saved_tensors
        of_directions = of_proxy = None
        if pending is not None:
            if pending.proxy is None:
                raise RuntimeError(
                    "This PartialFC has no centre optimizer, so its centres would never train. "
                    "They are not among head.parameters(): build CenterSGD, CenterAdamW or "
                    "CenterLamb on the head. To keep them fixed, call head.eval()."
                )
            pending.passes.append(WalkGradient(walk, of_sums, of_targets))
            # These are finite on all ranks or on none, so all skip a step or none does.
            of_proxy = (1 + 0 * (of_targets + of_sums).sum()).float()
        if ctx.needs_input_grad[0]:
            of_directions = slopes * of_sums.to(slopes.dtype)[:, None]
            of_directions.addcmul_(walk.targets.directions, of_targets.to(slopes.dtype)[:, None])
        return of_directions, of_proxy if ctx.needs_input_grad[1] else None, None, None
