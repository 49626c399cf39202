"""Running a model over images, with the batches dealt among the ranks, into memory or a file."""

import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from recognition.backbones import Backbone
from recognition.data import ImageSet, normalize_images
from recognition.distributed import Group, Shard, failing_together, gather_rows, rank, world_size
from recognition.errors import InputError
from recognition.files import atomic_path
from recognition.terminal import progress

# Ranks exchange their results after about this many images each, which bounds the memory held.
_IMAGES_PER_ROUND = 512
_DIVERGED = (
    "so its weights or BatchNorm statistics have diverged. Use an earlier checkpoint, or a lower "
    "learning rate."
)
_NAMES_AT_ONCE = 4096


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

    def stream(self, images: ImageSet, title: str = "Embedding") -> Iterator[tuple[int, Tensor]]:
        """Yield (first index, fp32 features on the CPU) in order, the same on every rank.

        Batches hold the same images on any number of ranks.
        """
        ranks, own_rank = world_size(self.group), rank(self.group)
        batches = range(0, len(images), self.batch_size)
        per_round = ranks * max(1, _IMAGES_PER_ROUND // self.batch_size)
        with progress(title, len(images), shown=self.show_progress and own_rank == 0) as bar:
            for first in range(0, len(batches), per_round):
                starts = batches[first : first + per_round]
                with failing_together(self.group):
                    share = self._embed_batches(images, starts[own_rank::ranks])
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

    def embed_here(self, images: Tensor) -> Tensor:
        """uint8 (N, 3, size, size) in, unit rows on the CPU out. No other rank takes part."""
        features = [torch.empty(0, self.embedding_dim)]
        with _inference(self.model, self.device):
            for part in images.split(self.batch_size) if len(images) else []:
                features.append(self._features(normalize_images(part.to(self.device))))
        rows = torch.cat(features)
        if not (rows.isfinite().all() and rows.any(dim=1).all()):
            raise InputError(
                f"The model gives an embedding that is zero or not finite, {_DIVERGED}"
            )
        return functional.normalize(rows)

    @property
    def embedding_dim(self) -> int:
        return self.model.embedding_dim

    def _embed_batches(self, images: ImageSet, starts: range) -> Tensor:
        # Threads keep a GPU fed, as decoding releases the GIL. On a CPU they would only compete.
        on_cpu = self.device.type == "cpu"
        features = [torch.empty(0, self.embedding_dim)]
        indices = [i for s in starts for i in range(s, min(s + self.batch_size, len(images)))]
        with ThreadPoolExecutor(4) as threads, _inference(self.model, self.device):
            decoded = (map if on_cpu else threads.map)(
                lambda index: images.image(index, self.model.image_size, self.if_larger), indices
            )
            for start in starts:
                count = min(self.batch_size, len(images) - start)
                pixels = torch.stack([next(decoded) for _ in range(count)]).to(self.device)
                features.append(self._features(normalize_images(pixels)))
                _check_features(features[-1], images, start)
        return torch.cat(features)

    def _features(self, batch: Tensor) -> Tensor:
        try:
            features = self.model(batch).float()
            if self.flip:
                features = (features + self.model(batch.flip(3)).float()) / 2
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
    model.eval()
    try:
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        ):
            yield
    finally:
        for module, training in modes:
            module.training = training


def _check_features(features: Tensor, images: ImageSet, start: int) -> None:
    finite = features.isfinite().all(dim=1)
    for usable, fault in ((finite, "non-finite"), (features.any(dim=1), "zero")):
        if not usable.all():
            name = images.describe(start + int(usable.int().argmin()))
            raise InputError(f"The model gives a {fault} embedding for {name}, {_DIVERGED}")


def write_embeddings(embedder: Embedder, images: ImageSet, out: Path) -> None:
    """Write `paths` (N,), unit `embeddings` (N, D) and their former `norms` (N,).

    `out` is an .npz file, or a new folder for three .npy files, which can be memory-mapped.
    All ranks call it, and rank 0 writes.
    """
    count, group = len(images), embedder.group
    norms = np.empty(count, dtype="<f4")
    writes = rank(group) == 0
    with ExitStack() as stack:
        with failing_together(group):
            if writes:
                open_member = stack.enter_context(_container(out))
                with open_member("paths.npy") as file:
                    _write_names(file, images)
                file = stack.enter_context(open_member("embeddings.npy"))
                _write_header(file, "<f4", (count, embedder.embedding_dim))
        for start, features in embedder.stream(images):
            with failing_together(group):
                if writes:
                    lengths = features.double().norm(dim=1, keepdim=True)
                    norms[start : start + len(features)] = lengths.flatten().numpy()
                    file.write((features / lengths).numpy().astype("<f4").tobytes())
        with failing_together(group):
            if writes:
                file.close()
                with open_member("norms.npy") as file:
                    _write_header(file, "<f4", (count,))
                    file.write(norms.tobytes())
                stack.close()


@contextmanager
def _container(out: Path) -> Iterator[Callable[[str], IO[bytes]]]:
    """Yields a function that opens one array's file. An archive has one open at a time."""
    if out.suffix.lower() == ".npz" and not out.is_dir():
        with atomic_path(out) as partial, zipfile.ZipFile(partial, "w") as archive:
            yield lambda name: archive.open(name, "w", force_zip64=True)
        return
    if out.is_file() or (out.suffix and not out.is_dir()):
        raise InputError(
            f"Cannot write embeddings to {out}. Give a file that ends in .npz, or a new folder "
            "with no dot in its name."
        )
    with atomic_path(out.absolute()) as partial:
        partial.mkdir()
        yield lambda name: (partial / name).open("wb")


def _write_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _write_names(file: IO[bytes], images: ImageSet) -> None:
    indices = range(len(images))
    dtype = f"<U{max((len(images.image_name(index)) for index in indices), default=1)}"
    _write_header(file, dtype, (len(images),))
    for start in indices[::_NAMES_AT_ONCE]:
        names = [images.image_name(index) for index in indices[start : start + _NAMES_AT_ONCE]]
        file.write(np.array(names, dtype=dtype).tobytes())
