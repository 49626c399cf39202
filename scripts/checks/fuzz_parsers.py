"""Coverage-guided fuzzing of the data parsers. Anything but a result or an InputError is a find.

    pip install atheris
    python scripts/checks/fuzz_parsers.py pair-list CORPUS_FOLDER -max_total_time=600

Arguments after the folder go to libFuzzer. A file in place of the folder is replayed.
"""

import argparse
import codecs
import inspect
import io
import json
import logging
import os
import pickle
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["recognition", "PIL"]):
    from PIL import Image

    from recognition.data import files as folders
    from recognition.data import images, open_dataset
    from recognition.data import photo as alignment
    from recognition.data.formats import record_index, records
    from recognition.data.index.cache import uncached
    from recognition.data.pairs import bins as pair_bins
    from recognition.data.text import exclusions, image_lists, landmarks, pair_lists
    from recognition.data.text.columns import ListOptions
    from recognition.data.text.landmarks import LandmarkFile
    from recognition.errors import InputError
    from recognition.evaluation.protocols import ijb

    Image.init()  # Its format readers would be imported later, without coverage.

FORMATS = Path(__file__).parents[2] / "tests" / "fixtures" / "formats"
LISTS = FORMATS.with_name("lists")
NEXT_FILE = b"<next>"
CFP_FILES = ("Pair_list_F.txt", "Pair_list_P.txt", "Split/FP/01/same.txt", "Split/FP/01/diff.txt")
IJB_FILES = ("_face_tid_mid.txt", "_name_5pts_score.txt", "_template_pair_label.txt")
IMAGES = ("ann/1.jpg", "Zoë/1.jpg", "#1/2.jpg", "a b/1.png")
LIST_SEEDS = {
    "image-list": ("*.lst", "images*.csv", "path_label.txt", "paths_only.txt", "casia.txt"),
    "pair-list": ("pairs_*",),
    "exclusions": ("exclusions.tsv",),
    "landmarks": ("landmarks.tsv", "casia.txt", "insightface_points.lst"),
    "idx": ("train.idx",),
}


def saved(data: bytes, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def fuzz_image_list(data: bytes, folder: Path) -> None:
    """The length chooses the columns that the user names."""
    path = saved(data, folder / "list.txt")
    options = ListOptions(None, *[(None, None), (None, "2"), ("path", "label")][len(data) % 3])
    with suppress(InputError):
        assert list(image_lists.ImageList(path, options).paths())
    assert all(label for _, label in image_lists.ImageList(path, options).entries())


def fuzz_pair_list(data: bytes, folder: Path) -> None:
    """Every layout in one file; or, cut at the marks, the four files of CFP."""
    if data.count(NEXT_FILE) == len(CFP_FILES) - 1:
        for name, content in zip(CFP_FILES, data.split(NEXT_FILE), strict=True):
            saved(content, folder / name)
        path = folder / "Split" / "FP"
    else:
        path = saved(data, folder / "pairs.txt")
        pair_lists.looks_like_pair_list(path)
    assert all(pair.first and pair.second for pair in pair_lists.read_pair_list(path)[0])


def fuzz_exclusions(data: bytes, folder: Path) -> None:
    """What is read must survive being written again."""
    names = exclusions.read_exclusions(saved(data, folder / "list.txt"))
    exclusions.write_exclusions(folder / "again.txt", *names)
    assert exclusions.read_exclusions(folder / "again.txt") == names


def fuzz_landmarks(data: bytes, folder: Path) -> None:
    path = saved(data, folder / "list.txt")
    with suppress(InputError):
        assert len(landmarks.landmarks_for(folders.ImageFiles(folder, IMAGES), path)) == len(IMAGES)
    for _, points in LandmarkFile(path, lambda fields: False).entries():
        alignment.align_picture(Image.new("RGB", (8, 8)), points, 4)


def fuzz_idx(data: bytes, folder: Path) -> None:
    """numpy's fast reader and the tolerant one, which a BOM selects, must agree."""
    keys, offsets = record_index.read_idx(saved(data, folder / "train.idx"))
    if data.isascii() and b"\0" not in data:
        with suppress(InputError):
            again = record_index.read_idx(saved(codecs.BOM_UTF8 + data, folder / "train.idx"))
            assert [keys.tolist(), offsets.tolist()] == [values.tolist() for values in again]


def fuzz_bin(data: bytes, folder: Path) -> None:
    (folder / "pairs.bin").write_bytes(data)
    encoded, pairs, same = pair_bins.read_bin(folder / "pairs.bin")
    assert pairs.shape == (len(same), 2)
    assert pairs.max() == len(encoded) - 1


def fuzz_recordio(data: bytes, folder: Path) -> None:
    """Whatever the vectorised index accepts, the plain record reader must read alike."""
    content, mark, lines = data.partition(NEXT_FILE)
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
    with uncached():
        open_dataset(folder / "shard.tar").encoded(0)


def fuzz_ijb(data: bytes, folder: Path) -> None:
    for ending, content in zip(IJB_FILES, data.split(NEXT_FILE), strict=False):
        saved(content, folder / "meta" / f"ijbc{ending}")
    for name in ("1.jpg", "2.jpg", "3.jpg"):
        saved(b"", folder / "loose_crop" / name)
    ijb.open_ijb(folder)


def fuzz_parquet(data: bytes, folder: Path) -> None:
    """Arrow parses the bytes, so the input is a table, as lines of `name,JSON value,...`."""
    import pyarrow.parquet

    try:
        lines = [line.split(",", 1) for line in data.decode().splitlines()]
        columns = [pyarrow.array(json.loads(f"[{values}]")) for _, values in lines]
        columns.append(pyarrow.array([b"image"] * len(columns[0])))
        table = pyarrow.table(columns, names=[*(name for name, _ in lines), "image"])
        pyarrow.parquet.write_table(table, folder / "shard.parquet")
    except (
        ValueError,
        TypeError,
        IndexError,
        OverflowError,
        RecursionError,
        pyarrow.ArrowException,
    ):
        return
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        open_dataset(folder / "shard.parquet", sequential=True).encoded(0)


def fuzz_image(data: bytes, folder: Path) -> None:
    """The JPEG shortcut must give what Pillow's own route gives."""
    picture = images.decode_image(data, "image")
    assert picture.mode == "RGB"
    images.reads_alike_everywhere(data)
    if data.startswith(b"\xff\xd8"):
        with suppress(OSError, ValueError, SyntaxError):
            assert picture.tobytes() == Image.open(io.BytesIO(data)).convert("RGB").tobytes()


def seeds(target: str) -> Iterator[bytes]:
    if target in LIST_SEEDS:
        for path in (path for pattern in LIST_SEEDS[target] for path in LISTS.glob(pattern)):
            text = path.read_text("utf-8")
            yield from (text.encode(encoding) for encoding in ("utf-8", "utf-16", "cp1252"))
            yield ('Title\r\n"path";x1;y1;offset;label;same\r\n' + text.replace("\t", ";")).encode()
        if target == "pair-list":
            yield NEXT_FILE.join([b"1 a.jpg\n2 b.jpg", b"1 c.jpg", b"1,1", b"2,1"])
    elif target == "bin":
        yield from (path.read_bytes() for path in FORMATS.glob("*/pairs.bin"))
    elif target == "recordio":
        payload = b"abcd" + records.MAGIC_BYTES
        parts = [records.format_record(label, 0, payload) for label in (1, (2, 3))]
        yield b"".join(parts) + NEXT_FILE + b"1\t0\n0\t%d\n" % len(parts[0])
        for rec in FORMATS.glob("*/train.rec"):
            idx = rec.with_suffix(".idx")
            yield rec.read_bytes() + (NEXT_FILE + idx.read_bytes() if idx.exists() else b"")
    elif target == "ijb":
        points = b"".join(b"%d.jpg 38 52 74 52 56 72 42 92 71 92 0.9\n" % n for n in (1, 2, 3))
        yield NEXT_FILE.join([b"1.jpg 1 1\n2.jpg 2 2\n3.jpg 3 2\n", points, b"1 2 1\n1 3 0\n"])
    elif target == "parquet":
        yield from (
            b"id,1,2,3\nceleb_id,7,7,8",
            b'label,"a","b"\nperson,"a","c"',
            b"Class,1.0,null",
        )
    elif target == "tar":
        for label, data in (("a.cls", b"3"), ("a.json", b'{"label": "b"}'), ("é" * 60, b"")):
            buffer = io.BytesIO()
            with tarfile.open(fileobj=buffer, mode="w") as archive:
                for name, content in (("x/a.jpg", b"image"), (f"x/{label}", data)):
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
    "image-list": fuzz_image_list,
    "pair-list": fuzz_pair_list,
    "exclusions": fuzz_exclusions,
    "landmarks": fuzz_landmarks,
    "idx": fuzz_idx,
    "bin": fuzz_bin,
    "recordio": fuzz_recordio,
    "tar": fuzz_tar,
    "ijb": fuzz_ijb,
    "parquet": fuzz_parquet,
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
    # These were imported too early to be instrumented, and two of the parsers run inside them.
    for owner in (pickle._Unpickler, tarfile.TarInfo, tarfile.TarFile):
        for member in vars(owner).values():
            if inspect.isfunction(function := getattr(member, "__func__", member)):
                atheris.instrument_func(function)
    logging.disable(logging.WARNING)
    images.MAX_PIXELS = 2**18  # Large images only slow the search.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "set")  # Lists look for their images in the folder above, too.
        for name in IMAGES:
            saved(b"", folder / name)

        def run(data: bytes) -> None:
            with suppress(InputError):
                TARGETS[args.target](data, folder)

        atheris.Setup([sys.argv[0], str(args.corpus), "-print_final_stats=1", *options], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
