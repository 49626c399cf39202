"""What our head is set against: the floor of three matrix products, and conventional heads."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from recognition.distributed import Shard, all_gather, all_reduce, rank, world_size
from recognition.errors import import_extra
from recognition.head.kernels import Kernels
from recognition.head.kernels.records import has_onednn, onednn_multiply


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


class DensePartialFC(nn.Module):
    """The usual design: top-k sampling, a dense gradient, and a stock optimizer. ArcFace 0.5."""

    def __init__(self, centers: Tensor, shard: Shard, sample_rate: float) -> None:
        super().__init__()
        self.centers, self.shard, self.sample_rate = nn.Parameter(centers), shard, sample_rate

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        gathered = list(all_gather(embeddings.detach()))
        gathered[rank()] = embeddings
        embeddings, labels = torch.cat(gathered), all_gather(labels).flatten() - self.shard.start
        if world_size() > 1:
            embeddings.register_hook(lambda gradient: all_reduce(gradient.contiguous()))
        (samples,) = ((labels >= 0) & (labels < len(self.shard))).nonzero(as_tuple=True)
        columns, centers = labels[samples], self.centers.view_as(self.centers)
        if self.sample_rate < 1:
            priorities = torch.rand(len(centers), device=centers.device).index_fill_(0, columns, 2)
            count = max(round(self.sample_rate * len(centers)), len(columns))
            chosen = priorities.topk(count).indices.sort().values
            columns, centers = torch.searchsorted(chosen, columns), centers[chosen]
        with torch.autocast(centers.device.type, torch.float16, enabled=centers.is_cuda):
            cosines = functional.normalize(embeddings) @ functional.normalize(centers).T
        cosines = cosines.float()
        targets = torch.cos(cosines[samples, columns].clamp(-1 + 1e-7, 1 - 1e-7).acos() + 0.5)
        logits = 64 * cosines.index_put_((samples, columns), targets)
        shard_sums = logits.logsumexp(1)
        shards = list(all_gather(shard_sums.detach()))
        shards[rank()] = shard_sums
        shard_targets = 64 * targets.sum()
        others = all_reduce(shard_targets.detach().clone()) - shard_targets.detach()
        return (torch.stack(shards).logsumexp(0).sum() - shard_targets - others) / len(labels)


def metric_learning_arcface(centers: Tensor) -> nn.Module:
    """pytorch-metric-learning's ArcFaceLoss. It neither shards nor samples."""
    losses = import_extra("pytorch_metric_learning.losses", "benchmark")
    head = losses.ArcFaceLoss(len(centers), centers.shape[1], margin=28.6479, scale=64)
    head.to(centers.device).W.data.copy_(centers.T)
    return head
