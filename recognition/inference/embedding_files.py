"""Writing embeddings as they are computed, so that they need not fit in memory."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from recognition.data import ImageSet
from recognition.distributed import failing_together, rank
from recognition.errors import InputError
from recognition.files import atomic_path
from recognition.inference.embedder import Embedder

_NAMES_AT_ONCE = 4096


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
