"""What backward records for the centres, until their optimizer's step uses it."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from recognition.distributed import Readback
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
        self._union: _Union | None = None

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

    def record(self, recorded: WalkGradient) -> None:
        self.passes.append(recorded)
        # Now, so that a GPU's answer is there before the backbone's backward pass has ended.
        is_early = not recorded.walk.rows.is_cpu and not self._have_same_rows()
        self._union = _Union(self.passes) if is_early else None

    def clear(self) -> None:
        for walk in (recorded.walk for recorded in self.passes):
            if walk.kept is not None:
                self._spare.append(self._borrowers.pop(walk))
                walk.kept = None
        self.passes.clear()
        self._union = None

    def tiles(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """(rows, gradient, factor): gradient × factor is for those rows' unit centres.

        Each row comes once, and may be updated before the next tile is asked for.
        """
        assert self.proxy is not None
        assert self.proxy.grad is not None
        first = self.passes[0].walk
        unit = functools.reduce(torch.maximum, (recorded.magnitude for recorded in self.passes))
        for recorded in self.passes:
            recorded.prepare(unit)
        factor = first.centers.new_empty(())
        torch.div(unit * self.proxy.grad, len(self.passes) * first.headroom, out=factor)
        tiles = (
            self._summed()
            if self._have_same_rows()
            else (self._union or _Union(self.passes)).tiles()
        )
        for rows, gradient in tiles:
            yield rows, gradient, factor

    def _have_same_rows(self) -> bool:
        walks = [recorded.walk for recorded in self.passes]
        return len(walks) == 1 or all(len(walk.rows) == len(walk.centers) for walk in walks)

    def _summed(self) -> Iterator[tuple[Tensor, Tensor]]:
        first, *others = self.passes
        rows, size = first.walk.rows, first.walk.tile_rows
        for start in range(0, len(rows), size):
            stop = min(start + size, len(rows))
            gradient = first.part(start, stop)
            for other in others:
                gradient += other.part(start, stop)
            yield rows[start:stop], gradient


class _Union:
    """The rows that any of several passes sampled, in tiles. No shape here depends on a value."""

    def __init__(self, passes: list[WalkGradient]) -> None:
        self._passes, self._size = passes, passes[0].walk.tile_rows
        sampled = [recorded.walk.rows for recorded in passes]
        in_order, origins = torch.cat(sampled).sort()
        places = (in_order.diff(prepend=in_order[:1]) != 0).cumsum(0)
        self._rows = torch.empty_like(in_order).scatter_(0, places, in_order)
        places = torch.empty_like(places).scatter_(0, origins, places)
        self._places_of = places.split([len(rows) for rows in sampled])
        starts = torch.arange(0, len(places) + self._size, self._size, device=places.device)
        edges = [torch.searchsorted(own, starts) for own in self._places_of]
        self._numbers = Readback(torch.stack([places.amax().expand_as(starts), *edges]))

    def tiles(self) -> Iterator[tuple[Tensor, Tensor]]:
        (last, *_), *edges_of = self._numbers.tolist()
        centers, size = self._passes[0].walk.centers, self._size
        for tile, rows in enumerate(self._rows[: last + 1].split(size)):
            gradient = centers.new_zeros((len(rows), centers.shape[1]))
            for recorded, own, edges in zip(self._passes, self._places_of, edges_of, strict=True):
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
    ) -> Tensor:
        terms, slopes = walk.run(with_slopes=directions.requires_grad)
        ctx.walk, ctx.pending = walk, pending
        ctx.save_for_backward(slopes)
        return terms

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_terms: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        walk, pending, (slopes,) = ctx.walk, ctx.pending, ctx.saved_tensors
        of_directions, factors, magnitude = walk.kernels.sample_gradients(
            of_terms, slopes, walk.targets.directions, walk.scale, walk.headroom
        )
        of_proxy = None
        if pending is not None:
            if pending.proxy is None:
                raise RuntimeError(
                    "This PartialFC has no centre optimizer, so its centres would never train. "
                    "They are not among head.parameters(): build CenterSGD, CenterAdamW or "
                    "CenterLamb on the head. To keep them fixed, call head.eval()."
                )
            pending.record(WalkGradient(walk, factors, magnitude))
            # 1 or NaN. It is finite on all ranks or on none, so all skip a step or none does.
            of_proxy = torch.div(magnitude, magnitude, out=torch.empty_like(pending.proxy))
        return of_directions, of_proxy if ctx.needs_input_grad[1] else None, None, None
