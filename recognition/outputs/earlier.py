"""The files that a command wrote in a folder of an earlier release, which has no record."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from recognition.files import sha256_of

PACKED = ("train.rec", "train.idx", "property", "identities.json", "sources.jsonl", "skipped.txt")
EMBEDDED = ("paths.npy", "embeddings.npy", "norms.npy", "quality.npy", "model.npy")
# Of a bundle of ee93380: its module, and those lines of its card that are the same for any model.
_MODULE = "250da4b554de341f66e6ca88882c37ed63e66a3ec3e6dd6f609cadcd94ac5584"
_CARD = "f493cb30dd86f01246fd13b7474393eaa06e995d0934ffff11c06945af8b5b97"
_VARYING_LINES = ("|", "`model.onnx` takes", "Licences inherited", "- **The colour order")


def written_earlier(folder: Path, command: str) -> list[str]:
    """By the folder's own manifest. An audit has none, and an alignment goes by its journal."""
    if command in _READERS:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return [name for name in _READERS[command](folder) if (folder / name).is_file()]
    return []


def _packed(folder: Path) -> list[str]:
    with suppress(FileNotFoundError):
        identities = json.loads((folder / "identities.json").read_bytes())
        if identities["rec_bytes"] == (folder / "train.rec").stat().st_size:
            return list(PACKED)
    return []


def _only_packed(folder: Path) -> list[str]:
    return [] if (folder / ".merge").is_dir() else _packed(folder)


def _merged(folder: Path) -> list[str]:
    """Its decisions.csv may hold edits, which the merge takes over itself."""
    return [*_packed(folder), "review.html"] if (folder / ".merge").is_dir() else []


def _split(folder: Path) -> list[str]:
    sides = ("train", "validation", "test")
    names = [f"{side}/{name}" for side in sides for name in _only_packed(folder / side)]
    # A split has two sides or more. One alone is a set that the user packed there.
    return names if len({name.partition("/")[0] for name in names}) > 1 else []


def _embedded(folder: Path) -> list[str]:
    return list(EMBEDDED) if all((folder / name).is_file() for name in EMBEDDED[:3]) else []


def _imported(folder: Path) -> list[str]:
    description = json.loads((folder / "model.json").read_bytes())
    steps = {origin["step"] for origin in description.get("lineage", [])}
    is_whole = description["weights_sha256"] == sha256_of(folder / "model.safetensors")
    is_imported = steps <= {"imported", "fetched"}
    return ["model.json", "model.safetensors"] if is_whole and is_imported else []


def _bundled(folder: Path) -> list[str]:
    checks = json.loads((folder / "checks" / "expected.json").read_bytes())
    pictures = [f"checks/{Path(check['picture']).name}" for check in checks]
    names = ["model.onnx", "checks/expected.json", *pictures]
    with suppress(FileNotFoundError):
        if sha256_of(folder / "recognizer.py") == _MODULE:
            names.append("recognizer.py")
    with suppress(FileNotFoundError):
        lines = (folder / "README.md").read_text("utf-8").split("---\n", 2)[-1].splitlines()
        fixed = [line for line in lines if line.strip() and not line.startswith(_VARYING_LINES)]
        if hashlib.sha256("\n".join(fixed).encode()).hexdigest() == _CARD:
            names.append("README.md")
    return names


_READERS: dict[str, Callable[[Path], list[str]]] = {
    "pack": _only_packed,
    "merge": _merged,
    "split": _split,
    "embed": _embedded,
    "import": _imported,
    "bundle": _bundled,
}
