"""The floor: a step's three matrix products, and nothing else."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from recognition.head.kernels import Kernels
from recognition.head.kernels.products import has_onednn, onednn_multiply


class Floor:
    """One tile's products, repeated for all sampled classes, so the operands stay in cache.

    Each takes the fastest of its routes: torch.mm or oneDNN, with the logits class by sample or
    sample by class, and the result either way round.
    """

    def __init__(self, sampled: int, batch_size: int, width: int, device: torch.device) -> None:
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        rows = min(sampled, 1024 if device.type == "cpu" else Kernels(device).tile_rows(batch_size))
        self._device, self._tiles = device, max(1, round(sampled / rows))
        # So that whole tiles add up to exactly the sampled classes.
        self.correction = sampled / (self._tiles * rows)
        centers, embeddings, logits = (
            torch.randn(shape, device=device).to(dtype)
            for shape in ((rows, width), (batch_size, width), (rows, batch_size))
        )
        layouts = (logits, logits.T.contiguous().T)
        self._products = [
            self._fastest([(centers, embeddings.T)]),
            self._fastest([(layout.T, centers) for layout in layouts]),
            self._fastest([(layout, embeddings) for layout in layouts]),
        ]

    def __call__(self) -> None:
        for _ in range(self._tiles):
            for product in self._products:
                product()

    def _fastest(self, operands: list[tuple[Tensor, Tensor]]) -> Callable[[], object]:
        routes: list[Callable[[], object]] = []
        for left, right in [*operands, *((right.T, left.T) for left, right in operands)]:
            routes.append(partial(torch.mm, left, right, out=left @ right))
            if left.is_cpu and has_onednn():
                routes.append(partial(onednn_multiply, left, right))
        rounds = [[self._seconds(route) for route in routes] for _ in range(7)]
        return routes[int(torch.tensor(rounds).amin(0).argmin())]

    def _seconds(self, route: Callable[[], object]) -> float:
        start = time.perf_counter()
        route()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter() - start
