"""Coverage-guided fuzzing of the data parsers. Anything but a result or an InputError is a find.

    pip install atheris
    python scripts/fuzz_parsers.py lists CORPUS_FOLDER -max_total_time=600

Arguments after the folder go to libFuzzer. A file in place of the folder is replayed.
"""

import argparse
import io
import logging
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import atheris
from PIL import Image

with atheris.instrument_imports(include=["recognition", "tarfile"]):
    from recognition.data import (
        alignment,
        archives,
        exclusions,
        image_lists,
        images,
        pair_bins,
        pair_lists,
        record_index,
        records,
    )
    from recognition.errors import InputError

FORMATS = Path(__file__).parents[1] / "tests" / "fixtures" / "formats"
LISTS = FORMATS.with_name("lists")
IDX_MARK = b"<idx>"


def fuzz_lists(data: bytes, folder: Path) -> None:
    """The table reader, under each layout that is built on it."""
    path = folder / "list.txt"
    path.write_bytes(data)
    readers: list[Callable[[Path], object]] = [
        lambda path: list(image_lists.read_image_list(path)),
        image_lists.read_path_list,
        pair_lists.read_pair_list,
        pair_lists.looks_like_pair_list,
        exclusions.read_exclusions,
        alignment.read_landmarks,
        record_index.read_idx,
    ]
    for read in readers:
        with suppress(InputError):
            read(path)


def fuzz_bin(data: bytes, folder: Path) -> None:
    (folder / "pairs.bin").write_bytes(data)
    encoded, pairs, same = pair_bins.read_bin(folder / "pairs.bin")
    assert pairs.shape == (len(same), 2)
    assert pairs.max() == len(encoded) - 1


def fuzz_recordio(data: bytes, folder: Path) -> None:
    """Whatever the vectorised index accepts, the plain record reader must read alike."""
    content, mark, lines = data.partition(IDX_MARK)
    rec, idx = folder / "train.rec", folder / "train.idx"
    rec.write_bytes(content)
    idx.write_bytes(lines)
    arrays = record_index.build_record_index(rec, idx if mark else None).arrays
    for offset, label in zip(arrays["offsets"].tolist(), arrays["labels"], strict=True):
        try:
            record = records.read_record(lambda n, at: content[at : at + n], offset, rec)
        except InputError as error:
            raise AssertionError("an indexed record is unreadable") from error
        assert record.payload
        assert record.label == arrays["raw_labels"][label] or record.label != record.label


def fuzz_tar(data: bytes, folder: Path) -> None:
    # Checksums are mended, or hardly any mutation would get past them.
    blocks = [bytearray(data[i : i + 512]) for i in range(0, len(data), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b"%06o\0 " % (sum(block[:148]) + 256 + sum(block[156:]))
    (folder / "shard.tar").write_bytes(b"".join(blocks))
    for name, label, _ in archives.tar_samples(folder / "shard.tar"):
        archives.label_of(label, name)


def fuzz_image(data: bytes, folder: Path) -> None:
    """The JPEG shortcut must give what Pillow's own route gives."""
    picture = images.decode_image(data, "image")
    assert picture.mode == "RGB"
    images.reads_alike_everywhere(data)
    if data.startswith(b"\xff\xd8"):
        with suppress(OSError, ValueError, SyntaxError):
            assert picture.tobytes() == Image.open(io.BytesIO(data)).convert("RGB").tobytes()


def seeds(target: str) -> Iterator[bytes]:
    if target == "lists":
        yield from (path.read_bytes() for path in LISTS.iterdir())
    elif target == "bin":
        yield from (path.read_bytes() for path in FORMATS.glob("*/pairs.bin"))
    elif target == "recordio":
        payload = b"abcd" + records.MAGIC_BYTES
        parts = [records.format_record(label, 0, payload) for label in (1, (2, 3))]
        yield b"".join(parts) + IDX_MARK + b"1\t0\n0\t%d\n" % len(parts[0])
        for rec in FORMATS.glob("*/train.rec"):
            idx = rec.with_suffix(".idx")
            yield rec.read_bytes() + (IDX_MARK + idx.read_bytes() if idx.exists() else b"")
    elif target == "tar":
        for label, text in (("a.cls", b"3"), ("a.json", b'{"label": "b"}'), ("é" * 60, b"")):
            buffer = io.BytesIO()
            with tarfile.open(fileobj=buffer, mode="w") as archive:
                for name, content in (("x/a.jpg", b"image"), (f"x/{label}", text)):
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
            yield buffer.getvalue()[:4096]
    else:
        picture = Image.radial_gradient("L").resize((9, 12)).convert("RGB")
        for kind in ("JPEG", "PNG", "PPM", "BMP", "WEBP"):
            for progressive in (False, True):
                buffer = io.BytesIO()
                picture.save(buffer, kind, progressive=progressive)
                yield buffer.getvalue()


TARGETS = {
    "lists": fuzz_lists,
    "bin": fuzz_bin,
    "recordio": fuzz_recordio,
    "tar": fuzz_tar,
    "image": fuzz_image,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("corpus", type=Path)
    args, options = parser.parse_known_args()
    if not args.corpus.is_file():
        args.corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds(args.target)):
            (args.corpus / f"seed-{number}").write_bytes(seed)
    logging.disable(logging.WARNING)
    images.MAX_PIXELS = 2**18  # Large images only slow the search.
    with tempfile.TemporaryDirectory() as folder:

        def run(data: bytes) -> None:
            with suppress(InputError):
                TARGETS[args.target](data, Path(folder))

        atheris.Setup([sys.argv[0], str(args.corpus), "-print_final_stats=1", *options], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
