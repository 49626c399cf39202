"""Running a model over images, with the batches dealt among the ranks."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recognition.backbones import Backbone
from recognition.data import ImageSet, normalize_images
from recognition.distributed import Group, Shard, failing_together, gather_rows, rank, world_size
from recognition.errors import InputError
from recognition.inference.quality import quality_of
from recognition.terminal import progress

# Ranks exchange their results after about this many images each, which bounds the memory held.
_IMAGES_PER_ROUND = 512
_DIVERGED = (
    "so its weights or BatchNorm statistics have diverged. Use an earlier checkpoint, or a lower "
    "learning rate."
)


@dataclass(frozen=True)
class Embedder:
    """A model, already on `device`, and how to run it. All ranks make the same calls.

    An image's feature is the mean of f(image) and f(mirror image), or f(image) without `flip`.
    """

    model: Backbone
    device: torch.device
    batch_size: int = 128
    flip: bool = True
    group: Group = None
    show_progress: bool = False
    if_larger: str | None = None  # the advice with which a whole photograph is refused

    def stream(
        self, images: ImageSet, title: str = "Embedding", graded: bool = False
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield (first index, fp32 features on the CPU) in order, the same on every rank.

        Batches hold the same images on any number of ranks. With `graded`, a further column holds
        each face's quality.
        """
        ranks, own_rank = world_size(self.group), rank(self.group)
        batches = range(0, len(images), self.batch_size)
        per_round = ranks * max(1, _IMAGES_PER_ROUND // self.batch_size)
        with progress(title, len(images), shown=self.show_progress and own_rank == 0) as bar:
            for first in range(0, len(batches), per_round):
                starts = batches[first : first + per_round]
                with failing_together(self.group):
                    share = self._embed_batches(images, starts[own_rank::ranks], graded)
                dealt = [rows.split(self.batch_size) for rows in gather_rows(share, self.group)]
                features = torch.cat([dealt[i % ranks][i // ranks] for i in range(len(starts))])
                bar.update(len(features))
                yield starts[0], features

    def unit_embeddings(
        self, images: ImageSet, title: str = "Embedding", keep: Shard | None = None
    ) -> Tensor:
        """(N, D) on the CPU, for all images or for those that this rank is to `keep`."""
        keep = Shard(0, len(images)) if keep is None else keep
        embeddings = torch.empty(len(keep), self.embedding_dim)
        for start, features in self.stream(images, title):
            kept = features[max(0, keep.start - start) : max(0, keep.stop - start)]
            first = max(0, start - keep.start)
            embeddings[first : first + len(kept)] = functional.normalize(kept.double())
        return embeddings

    def graded_embeddings(self, images: ImageSet, title: str) -> tuple[Tensor, Tensor | None]:
        """Unit rows, and the faces' quality if that costs nothing more."""
        if not self.flip:
            return self.unit_embeddings(images, title), None
        embeddings, quality = torch.empty(len(images), self.embedding_dim), torch.empty(len(images))
        for start, part in self.stream(images, title, graded=True):
            rows = slice(start, start + len(part))
            embeddings[rows], quality[rows] = (
                functional.normalize(part[:, :-1].double()),
                part[:, -1],
            )
        return embeddings, quality

    def embed_here(self, images: Tensor, graded: bool = False) -> Tensor:
        """uint8 (N, 3, size, size) in, unit rows on the CPU out. No other rank takes part."""
        features = [torch.empty(0, self.embedding_dim + graded)]
        with _inference(self.model, self.device):
            if len(images):
                for part in images.split(self.batch_size):
                    features.append(self._features(normalize_images(part.to(self.device)), graded))
        rows, quality = torch.cat(features).tensor_split([self.embedding_dim], dim=1)
        if not (rows.isfinite().all() and rows.any(dim=1).all()):
            raise InputError(
                f"The model gives an embedding that is zero or not finite, {_DIVERGED}"
            )
        return torch.cat([functional.normalize(rows), quality], dim=1)

    @property
    def embedding_dim(self) -> int:
        return self.model.embedding_dim

    def _embed_batches(self, images: ImageSet, starts: range, graded: bool) -> Tensor:
        # Threads keep a GPU fed, as decoding releases the GIL. On a CPU they would only compete.
        on_cpu = self.device.type == "cpu"
        features = [torch.empty(0, self.embedding_dim + graded)]
        indices = [i for s in starts for i in range(s, min(s + self.batch_size, len(images)))]
        with ThreadPoolExecutor(4) as threads, _inference(self.model, self.device):
            decoded = (map if on_cpu else threads.map)(
                lambda index: images.image(index, self.model.image_size, self.if_larger), indices
            )
            for start in starts:
                count = min(self.batch_size, len(images) - start)
                pixels = torch.stack([next(decoded) for _ in range(count)]).to(self.device)
                features.append(self._features(normalize_images(pixels), graded))
                _check_features(features[-1][:, : self.embedding_dim], images, start)
        return torch.cat(features)

    def _features(self, batch: Tensor, graded: bool) -> Tensor:
        try:
            features = straight = self.model(batch).float()
            if self.flip or graded:
                mirrored = self.model(batch.flip(3)).float()
                features = (straight + mirrored) / 2 if self.flip else straight
            if graded:
                features = torch.column_stack([features, quality_of(batch, straight, mirrored)])
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.device} has too little memory to embed {len(batch)} images at once. "
                "Lower the batch size of the evaluation."
            ) from error
        return features.cpu()


@contextmanager
def _inference(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode in fp32. Each submodule's mode, and the global generators, are restored after."""
    modes = [(module, module.training) for module in model.modules()]
    # By default, a GPU rounds the operands of an fp32 convolution to TF32.
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    precisions = [(backend, backend.fp32_precision) for backend in backends]
    model.eval()
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        ):
            yield
    finally:
        for backend, precision in precisions:
            backend.fp32_precision = precision
        for module, training in modes:
            module.training = training


def _check_features(features: Tensor, images: ImageSet, start: int) -> None:
    finite = features.isfinite().all(dim=1)
    for usable, fault in ((finite, "non-finite"), (features.any(dim=1), "zero")):
        if not usable.all():
            name = images.describe(start + int(usable.int().argmin()))
            raise InputError(f"The model gives a {fault} embedding for {name}, {_DIVERGED}")
