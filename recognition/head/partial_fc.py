"""Partial FC (An et al. 2022): a margin softmax over centres that are sharded and sampled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from recognition.distributed import (
    Group,
    Shard,
    all_gather,
    all_reduce,
    balanced_shard,
    derive_seed,
    gather_rows,
    rank,
    world_size,
)
from recognition.errors import InputError, check_choice, check_range
from recognition.head.centers import initial_centers
from recognition.head.exchange import Exchange, GlobalBatch
from recognition.head.kernels import Kernels, LossRule, choose_kernels, without_autocast
from recognition.head.margins import ArcFace, Margin, NegativeRules
from recognition.head.pending import PendingGradient, RecordedWalk
from recognition.head.sampling import (
    Choice,
    ascending,
    sample_classes,
    seeded_generator,
    with_chosen,
)
from recognition.head.walk import Walk

_STATISTICS = ("accuracy", "target_cosine", "embedding_norm")
_ALL_RANKS = -1


@dataclass
class ShardOutputs:
    """The global batch against the S classes that this rank sampled. None of it has a gradient."""

    classes: Tensor  # (S,): the class of each column, ascending
    logits: Tensor  # (B, S), with margin and scale
    probabilities: Tensor  # (B, S): rows sum to 1 over all ranks, or to 0 if ignored
    labels: Tensor  # (B,): each target's column, or -1 if it is ignored or on another rank


class PartialFC(nn.Module):
    """This rank's batch in, the mean loss of the global batch out.

    Build it on every rank, outside DDP, and train it with a centre optimizer. The embeddings'
    gradient is scaled for a backbone whose gradients DDP averages over the same group. In eval
    mode all classes count, and the centres get no gradient.

    Args:
        margin: None is `ArcFace(0.5)`.
        sample_rate: the share of each rank's classes in a step. The batch's own are always in.
        sampler: chooses negative classes, which then come before the random ones. It is given a
            `Choice`, and returns class numbers, the most wanted first.
        init: "normal" is N(0, 0.01²); "xavier" is Xavier normal for the whole matrix.
        sub_centers: centres a class, in consecutive rows. A class's cosine is their maximum.
        filter_threshold: a negative cosine above this is set to 0, as a likely wrong label.
        margin_warmup: the number of training calls over which the margin grows from nothing.
        ignore_index: samples with this label count for nothing.
        product_dtype: torch.float16 or torch.bfloat16 for the operands of the matrix products.
        logit_budget_mb: MiB for keeping logits until the step. The rest cost a fourth product.
        tile_size: classes in a tile. None suits the device.
        fused: use the C or Triton kernels, where they work.
        whole_state: `state_dict` here and in the optimizer gathers all ranks' rows, for loops that
            save only rank 0's. Then the head may also lie inside DDP.

    Attributes:
        centers: this rank's rows, for the classes `shard.start` to `shard.stop` − 1.
        calls: training calls so far. With `seed` and the rank, it decides the negatives.
        statistics: the last batch's accuracy, target_cosine and embedding_norm, as tensors.
        sample_losses: the loss of each sample of the last global batch, rank after rank.
    """

    sampler: Callable[[Choice], Tensor] | None

    def __init__(
        self,
        embedding_dim: int,
        num_classes: int,
        *,
        margin: Margin | None = None,
        scale: float = 64.0,
        sample_rate: float = 1.0,
        sampler: Callable[[Choice], Tensor] | None = None,
        seed: int = 0,
        group: Group = None,
        device: torch.device | str | None = None,
        init: str = "normal",
        sub_centers: int = 1,
        filter_threshold: float | None = None,
        margin_warmup: int = 0,
        ignore_index: int = -1,
        product_dtype: torch.dtype | None = None,
        logit_budget_mb: float = 2048,
        tile_size: int | None = None,
        fused: bool = True,
        whole_state: bool = False,
    ) -> None:
        super().__init__()
        check_range("embedding_dim", embedding_dim, at_least=1)
        check_range("scale", scale, above=0)
        check_range("sample_rate", sample_rate, above=0, at_most=1)
        check_range("sub_centers", sub_centers, at_least=1)
        check_range("margin_warmup", margin_warmup, at_least=0)
        check_range("logit_budget_mb", logit_budget_mb, at_least=0)
        check_choice("init", init, ("normal", "xavier"))
        check_choice("product_dtype", product_dtype, (None, torch.float16, torch.bfloat16))
        if filter_threshold is not None:
            check_range("filter_threshold", filter_threshold, above=0, at_most=1)
        if tile_size is not None:
            check_range("tile_size", tile_size, at_least=1)
        if margin is not None and not isinstance(margin, Margin):
            raise InputError(f"margin is {margin!r}. Pass a Margin, such as ArcFace(0.5).")
        if num_classes < world_size(group):
            raise InputError(
                f"{num_classes} classes cannot be split over {world_size(group)} ranks, as each "
                "needs at least one. Use fewer ranks."
            )
        self.embedding_dim, self.num_classes, self.group = embedding_dim, num_classes, group
        self.scale, self.sample_rate, self.seed = scale, sample_rate, seed
        self.sub_centers, self.filter_threshold = sub_centers, filter_threshold
        self.margin_warmup, self.product_dtype = margin_warmup, product_dtype
        self.tile_size, self.fused, self.whole_state = tile_size, fused, whole_state
        self.shard = balanced_shard(num_classes, world_size(group), rank(group))
        self.calls = 0
        vars(self)["sampler"] = sampler  # Even a module is no part of the head's own state.
        self.sample_losses = torch.zeros(0)
        self.statistics: dict[str, Tensor] = {}
        self.pending = PendingGradient(int(logit_budget_mb * 2**20))
        self._exchange = Exchange(num_classes, ignore_index, group)

        device = torch.get_default_device() if device is None else torch.device(device)
        self.margin = (ArcFace(0.5) if margin is None else margin).to(device)
        deviation = 0.01 if init == "normal" else math.sqrt(2 / (num_classes + embedding_dim))
        rows = Shard(self.shard.start * sub_centers, self.shard.stop * sub_centers)
        # No buffer, which DDP would overwrite with rank 0's.
        self.centers = initial_centers(rows, embedding_dim, deviation, seed, device)

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        return_outputs: bool = False,
        batch_sizes: Sequence[int] | None = None,
    ) -> Any:
        """The loss for `embeddings` (N, D) and `labels` (N,), or (loss, ShardOutputs).

        N may differ between ranks. Giving every rank's N as `batch_sizes` spares a GPU the wait
        for input checks: a label out of range then gives a NaN loss, not an error.
        """
        self._check_use()
        centers = self.centers
        with without_autocast(centers.device):
            product_dtype = self.product_dtype or centers.dtype
            kernels = choose_kernels(
                centers.device, centers.dtype, self.embedding_dim, product_dtype, self.fused
            )
            batch = self._exchange.gather(embeddings, labels, centers, batch_sizes, kernels)
            walk, rules = self._plan_walk(batch, product_dtype, kernels)
            pending = self.pending if self.training and torch.is_grad_enabled() else None
            proxy = None if pending is None else pending.proxy
            if proxy is not None:
                self.pending.lend_memory(walk)
            own_terms = RecordedWalk.apply(batch.directions, proxy, walk, pending)
            shards = all_gather(own_terms.detach(), self.group)

            has_state = type(self.margin).observe is not Margin.observe
            if has_state and not self.margin.changes_negatives:
                self._observe(shards[:, 0].sum(0), batch)
            strength = self.calls / self.margin_warmup if self.calls < self.margin_warmup else 1
            rule = LossRule(self.margin, self.scale, strength, rank(self.group), centers.dtype)
            loss = kernels.batch_loss(own_terms, shards, batch.norms, batch.counted, rule)

            self.calls += self.training
            self.statistics = dict(zip(_STATISTICS, loss.statistics, strict=True))
            self.sample_losses = loss.losses
            if return_outputs:
                return loss.mean, self._outputs(walk, rules, batch, loss.target_logits, loss.losses)
        return loss.mean

    def _check_use(self) -> None:
        if self.centers.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"The centres are {self.centers.dtype}, which would lose their updates. Leave the "
                "head in fp32, and set product_dtype for half-precision products."
            )
        wrapper = getattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", None)
        if wrapper is not None and not self.whole_state and self in wrapper.modules():
            raise InputError(
                "PartialFC is inside DistributedDataParallel, so saving rank 0's state would lose "
                "the other ranks' centres. Wrap only the backbone, or give it whole_state=True."
            )

    def _observe(self, target_cosines: Tensor, batch: GlobalBatch) -> None:
        if self.training:
            seed = derive_seed(self.seed, "margin", self.calls)
            self.margin.observe(target_cosines, batch.norms.detach(), batch.counted, seed)

    @torch.no_grad()
    def _plan_walk(
        self, batch: GlobalBatch, product_dtype: torch.dtype, kernels: Kernels
    ) -> tuple[Walk, NegativeRules]:
        centers, per_class, directions = self.centers, self.sub_centers, batch.directions.detach()
        targets = kernels.targets(
            centers, directions, batch.labels, batch.counted, self.shard.start, per_class
        )
        target_cosines = targets.cosines
        if self.margin.changes_negatives:
            target_cosines = all_reduce(target_cosines.clone(), group=self.group)
            self._observe(target_cosines, batch)
        rules = NegativeRules(per_class, self.filter_threshold, self.margin, target_cosines)
        rows = self._sample(targets.classes, batch, kernels)
        if per_class > 1:
            rows = (rows[:, None] * per_class + torch.arange(per_class, device=rows.device)).view(
                -1
            )
        # A multiple of 8 keeps each tile's kept exponentials aligned in memory.
        tile_size = self.tile_size or 8 * max(
            1, kernels.tile_rows(len(directions)) // per_class // 8
        )
        walk = Walk(
            centers,
            rows,
            directions,
            targets,
            rules,
            sub_centers=per_class,
            scale=self.scale,
            tile_rows=tile_size * per_class,
            product_dtype=product_dtype,
            kernels=kernels,
        )
        return walk, rules

    def _sample(self, positives: Tensor, batch: GlobalBatch, kernels: Kernels) -> Tensor:
        """This step's classes, ascending and counted from the shard's start."""
        classes, device = len(self.shard), self.centers.device
        wanted = max(1, round(self.sample_rate * classes))
        if wanted == classes or not self.training:
            return torch.arange(classes, device=device)
        seed = derive_seed(self.seed, "negatives", self.calls, rank(self.group))
        generator = seeded_generator(seed, device)
        sampled = sample_classes(positives, classes, wanted, generator, kernels)
        if self.sampler is not None:
            choice = Choice(
                embeddings=batch.directions.detach(),
                labels=batch.labels,
                centers=self.centers,
                classes=range(self.shard.start, self.shard.stop),
                count=wanted,
                calls=self.calls,
                generator=generator,
            )
            sampled = with_chosen(self.sampler(choice), choice, positives, sampled)
        return ascending(sampled)

    @torch.no_grad()
    def _outputs(
        self,
        walk: Walk,
        rules: NegativeRules,
        batch: GlobalBatch,
        target_logits: Tensor,
        losses: Tensor,
    ) -> ShardOutputs:
        values, _ = rules(functional.normalize(self.centers[walk.rows]) @ walk.directions.T)
        values = values.unflatten(0, (-1, self.sub_centers)).amax(1).T.double()
        places = walk.target_places
        labels = (places // self.sub_centers).where(places < len(walk.rows), -1)
        is_target = labels[:, None] == torch.arange(values.shape[1], device=values.device)
        logits = self.scale * torch.where(is_target, target_logits[:, None], values)
        probabilities = torch.exp(logits - (self.scale * target_logits + losses)[:, None])
        probabilities = probabilities.where(batch.counted[:, None], 0)
        classes = walk.rows[:: self.sub_centers] // self.sub_centers + self.shard.start
        dtype = self.centers.dtype
        return ShardOutputs(classes, logits.to(dtype), probabilities.to(dtype), labels)

    def rows_to_save(self, rows: Tensor) -> Tensor:
        return torch.cat(gather_rows(rows.cpu(), self.group)) if self.whole_state else rows

    def rows_to_load(self, saved: Tensor) -> Tensor:
        start, stop = (edge * self.sub_centers for edge in (self.shard.start, self.shard.stop))
        return saved[start:stop] if len(saved) == self.num_classes * self.sub_centers else saved

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.centers = fn(self.centers)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}centers"] = self.rows_to_save(self.centers)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *arguments: Any, **named: Any) -> None:
        state, prefix, *_ = arguments
        if (key := f"{prefix}centers") in state:
            state[key] = self.rows_to_load(state[key])
        self._buffers["centers"] = vars(self).pop("centers")  # So PyTorch checks and copies them.
        try:
            super()._load_from_state_dict(*arguments, **named)
        finally:
            vars(self)["centers"] = self._buffers.pop("centers")

    def get_extra_state(self) -> Tensor:
        start = _ALL_RANKS if self.whole_state else self.shard.start
        return torch.tensor([self.calls, start], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        calls, start = state.tolist()
        if start not in (self.shard.start, _ALL_RANKS):
            raise InputError(
                f"This state holds the centres from class {start} on, but this rank's start at "
                f"{self.shard.start}. Save and load the head's state on each rank separately, or "
                "give it whole_state=True."
            )
        self.calls = calls

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, {self.num_classes}, sample_rate={self.sample_rate}"
