"""The heads that ours is compared with."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from recognition.distributed import Shard, all_gather, all_reduce, rank, world_size
from recognition.errors import import_extra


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
        own = logits.logsumexp(1)
        shards = list(all_gather(own.detach()))
        shards[rank()] = own
        own_targets = 64 * targets.sum()
        others = all_reduce(own_targets.detach().clone()) - own_targets.detach()
        return (torch.stack(shards).logsumexp(0).sum() - own_targets - others) / len(labels)


def metric_learning_arcface(centers: Tensor) -> nn.Module:
    """pytorch-metric-learning's ArcFaceLoss. It neither shards nor samples."""
    losses = import_extra("pytorch_metric_learning.losses", "benchmark")
    head = losses.ArcFaceLoss(len(centers), centers.shape[1], margin=28.6479, scale=64)
    head.to(centers.device).W.data.copy_(centers.T)
    return head
