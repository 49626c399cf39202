"""Embeddings on disk: what `recognition embed` writes, and reading that back as a gallery."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.data import ImageSet
from recognition.distributed import failing_together, rank
from recognition.errors import InputError
from recognition.files import atomic_path
from recognition.inference.embedder import Embedder
from recognition.outputs import replacing_folder
from recognition.storage import local_path

_NAMES_AT_ONCE = _ROWS_AT_ONCE = _FACES_COMPARED = 4096
_ONE_PERSONS_LEAD = 0.2  # of the mean cosine, over that of two people


@dataclass(frozen=True)
class StoredFaces:
    source: str
    embeddings: np.ndarray
    labels: np.ndarray
    class_names: list[str]
    quality: np.ndarray | None
    model: str | None  # the digest of the model that made them

    def __len__(self) -> int:
        return len(self.labels)

    def stream(self) -> Iterator[tuple[int, Tensor]]:
        """Like an `Embedder`'s, in unit rows."""
        for start in range(0, len(self), _ROWS_AT_ONCE):
            rows = torch.tensor(self.embeddings[start : start + _ROWS_AT_ONCE]).float()
            if not (rows.isfinite().all() and rows.any(dim=1).all()):
                raise InputError(f"{self.source} has a row that is zero or not finite. Remove it.")
            yield start, functional.normalize(rows)

    def check_made_by(self, model: str, digest: str, length: int, is_vouched: bool) -> None:
        """A file that names no model is taken on the word of --gallery-model."""
        if self.model != digest and (self.model or not is_vouched):
            cause = f"was not made by {model}" if self.model else "does not say which model made it"
            raise InputError(
                f"{self.source} {cause}, and two models' embeddings seldom compare. Give the very "
                "file that made it as --gallery-model, or embed the faces again."
            )
        if self.embeddings.shape[1] != length:
            raise InputError(
                f"{self.source} has {self.embeddings.shape[1]} numbers a face, and {model} gives "
                f"{length}. Name the model that made it."
            )


def open_stored(source: str) -> StoredFaces | None:
    """None if `source` is no such file. A face's person is its label, folder or file's name."""
    path = local_path(source)
    try:
        if (path / "embeddings.npy").is_file():
            return _stored(source, {file.stem: np.load(file, "r") for file in path.glob("*.npy")})
        if path.suffix.lower() == ".npz" and path.is_file():
            with np.load(path) as arrays:
                return _stored(source, arrays)
    except (OSError, ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{source} is no gallery ({error}). It takes `embeddings` (N, D), and `paths` or "
            "`labels` (N,), as `recognition embed` writes them."
        ) from error
    return None


def _stored(source: str, arrays: Mapping[str, np.ndarray]) -> StoredFaces:
    embeddings, quality = arrays["embeddings"], arrays.get("quality")
    if "labels" in arrays:
        people = arrays["labels"].astype(str).tolist()
    else:
        paths = list(map(PurePosixPath, arrays["paths"].tolist()))
        if all(path.name.isdecimal() for path in paths):
            raise ValueError("its paths are only numbers, which name nobody")
        people = _people_in(paths, embeddings)
    lengths = {len(embeddings), len(people), len(people if quality is None else quality)}
    if embeddings.ndim != 2 or embeddings.dtype.kind != "f" or len(lengths) > 1 or not people:
        raise ValueError(f"it has {len(people)} names for {embeddings.dtype} {embeddings.shape}")
    names, labels = np.unique(people, return_inverse=True)
    model = str(arrays["model"].item()) if "model" in arrays else None
    return StoredFaces(source, embeddings, labels, names.tolist(), quality, model)


def _people_in(paths: list[PurePosixPath], embeddings: np.ndarray) -> list[str]:
    """The faces decide between ann/2020/1.jpg and staff/ann/1.jpg."""
    folders = [path.parent.parts or (path.stem,) for path in paths]
    levels = zip(*folders, strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    if shared and shared == min(map(len, folders)):  # They all lie in one person's folder.
        return [parts[shared - 1] for parts in folders]
    outer, inner = ([parts[place] for parts in folders] for place in (shared, -1))
    if outer == inner or len(embeddings) != len(paths):
        return outer
    chosen = slice(None, _FACES_COMPARED)
    rows = functional.normalize(torch.tensor(embeddings[chosen]).float())
    cosines = (rows @ rows.T).numpy()
    in_outer, in_inner = (
        np.equal.outer(*[np.unique(names[chosen], return_inverse=True)[1]] * 2)
        for names in (outer, ["/".join(parts) for parts in folders])
    )
    if not (across := cosines[in_outer & ~in_inner]).size:
        return outer
    strangers = cosines[~in_outer].mean() if not in_outer.all() else 0
    return outer if across.mean() - strangers > _ONE_PERSONS_LEAD else inner


def write_embeddings(
    embedder: Embedder,
    images: ImageSet,
    out: Path,
    model: str,
    people: Mapping[str, str] | None = None,
) -> None:
    """Write `paths`, unit `embeddings`, their former `norms`, `quality`, and the `model`'s digest.

    With `people`, which has each image's label by its name, it also writes `labels`.
    `out` is an .npz file, or a new folder for .npy files, which can be memory-mapped.
    All ranks call it, and rank 0 writes.
    """
    count, group = len(images), embedder.group
    norms, quality = np.empty((2, count), dtype="<f4")
    writes = rank(group) == 0
    with ExitStack() as stack:
        with failing_together(group):
            if writes:
                open_member = stack.enter_context(_container(out))
                with open_member("paths.npy") as file:
                    _write_names(file, images.image_name, count)
                if people:
                    with open_member("labels.npy") as file:
                        _write_names(file, lambda i: people.get(images.image_name(i), ""), count)
                file = stack.enter_context(open_member("embeddings.npy"))
                _write_header(file, "<f4", (count, embedder.embedding_dim))
        for start, graded in embedder.stream(images, graded=True):
            with failing_together(group):
                if writes:
                    features, quality[start : start + len(graded)] = graded[:, :-1], graded[:, -1]
                    lengths = features.double().norm(dim=1, keepdim=True)
                    norms[start : start + len(features)] = lengths.flatten().numpy()
                    file.write((features / lengths).numpy().astype("<f4").tobytes())
        with failing_together(group):
            if writes:
                file.close()
                for name, array in {
                    "norms": norms,
                    "quality": quality,
                    "model": np.array(model),
                }.items():
                    with open_member(f"{name}.npy") as file:
                        np.save(file, array)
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
    with replacing_folder(out.absolute(), "embed") as partial:
        yield lambda name: (partial / name).open("wb")


def _write_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _write_names(file: IO[bytes], name_of: Callable[[int], str], count: int) -> None:
    indices = range(count)
    dtype = f"<U{max(map(len, map(name_of, indices)), default=1)}"
    _write_header(file, dtype, (count,))
    for start in indices[::_NAMES_AT_ONCE]:
        names = list(map(name_of, indices[start : start + _NAMES_AT_ONCE]))
        file.write(np.array(names, dtype=dtype).tobytes())
