"""What a path in a tree is, going by its name."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

# Where operating systems, storage boxes and cameras keep deleted files, snapshots and previews.
_STRAY_FOLDERS = {
    *("__macosx", "$recycle.bin", "recycler", "lost+found", "system volume information"),
    *("#recycle", "#snapshot", "~snapshot", "@eadir", "@tmp", "@sharebin", "@recycle"),
    *("@recently-snapshot", "@transcode", "@__thumb", "network trash folder", "temporary items"),
    *("lost.dir", "found.000"),
}
COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVES = (".zip", ".tar", *COMPRESSED_TARS)
# KEY.cls labels KEY.jpg. KEY.txt does not: by WebDataset's custom, it is a caption.
LABEL_FILES = (".cls", ".cls.txt", ".label", ".identity", ".id", ".json")
TABLES = (".csv", ".tsv", ".txt", ".lst", ".jsonl")
HUB_TABLES = ("metadata.csv", "metadata.jsonl")

_CONVERT = "Write its images to a folder for each person, with {}, and name that folder."
_FOREIGN_FORMATS = {
    (".mdb", ".lmdb"): ("LMDB", _CONVERT.format("the lmdb package")),
    (".tfrecord", ".tfrecords", ".tfrec"): ("TFRecord", _CONVERT.format("tf.data")),
    (".arrow", ".feather"): (
        "Arrow",
        "Save it as Parquet, with the datasets package's to_parquet. Then run "
        "`recognition data pack` on that.",
    ),
    (".npz", ".npy"): ("NumPy's format", _CONVERT.format("NumPy and Pillow")),
    (".h5", ".hdf5"): ("HDF5", _CONVERT.format("h5py")),
    (".7z", ".rar", ".zst"): ("a kind of archive", "Unpack it, and name the folder."),
}
_SHARD_NUMBER = re.compile(r"[-_.][0-9]+(-of-[0-9]+)?$")
_HUB_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}.*")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")


def is_stray(name: str) -> bool:
    """Whether a file or folder of this name is passed over, with all that is in it."""
    return name.startswith(".") or name.lower() in _STRAY_FOLDERS


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def archive_stem(path: str) -> str:
    return next(path[: -len(suffix)] for suffix in ARCHIVES if path.lower().endswith(suffix))


def foreign_format(name: str) -> str | None:
    """The end of a sentence about a file in a format that is not read, and the way out."""
    unnumbered = _SHARD_NUMBER.sub("", name.lower())
    for suffixes, (format, way_out) in _FOREIGN_FORMATS.items():
        if unnumbered.endswith(suffixes):
            return f"is in {format}, which is not read as a set of images. {way_out}"
    return None


def splits_of(shards: Iterable[str]) -> list[str]:
    """The splits, such as train and test, that the shards' names speak of."""
    names = (PurePosixPath(shard).name.lower() for shard in shards)
    matches = (_HUB_SHARD.match(name) or _SPLIT.search(name) for name in names)
    return sorted({match[1] for match in matches if match})
