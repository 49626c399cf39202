"""Models on the Hugging Face Hub: hf:OWNER/REPO[@REVISION][/FILE]. Only weights are fetched."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError

from recognition.errors import InputError, PassingError
from recognition.files import sha256_of
from recognition.models.folder import DESCRIPTION_FILE, WEIGHTS_FILE
from recognition.models.onnx.runtime import weight_files
from recognition.terminal import remark

_ADDRESS = re.compile(r"hf:(?://)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
# Where a repository has one model in several forms, the earliest of these is taken.
_FORMS = ((".safetensors",), (".pt", ".pth", ".ckpt", ".bin"), (".onnx",))
_SUFFIXES = tuple(suffix for form in _FORMS for suffix in form)
# What else face packs hold: detectors, landmarks, age and sex, and face swapping.
_OTHER_TASKS = re.compile(
    r"^det_|detect|scrfd|retina|yunet|yolo|mtcnn|2d106|1k3d68|landmark|aligner|gender|swapper", re.I
)


@dataclass(frozen=True)
class PinnedFile:
    repo: str
    name: str
    revision: str
    sha256: str
    summary: str

    def cached(self) -> Path | None:
        found = hub.try_to_load_from_cache(self.repo, self.name, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def fetch(self, option: str) -> Path:
        """`option` is how a user gives the file instead."""
        advice = (
            f"Download {self.name} from https://huggingface.co/{self.repo} by other means, and "
            f"give it with {option}."
        )
        if (path := self.cached()) is None:
            with _fetching(f"{self.summary}, {self.repo},", self.name, advice):
                path = Path(hub.hf_hub_download(self.repo, self.name, revision=self.revision))
        if sha256_of(path) != self.sha256:
            raise InputError(f"{path} has the wrong checksum. Delete {path.resolve()}. {advice}")
        return path


def is_hub_address(model: str | os.PathLike[str]) -> bool:
    return os.fspath(model).startswith("hf:")


def fetch(address: str) -> tuple[Path, str | None]:
    """The weights' file in the Hub's cache, and their licence if the Hub states one."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise InputError(f"{address} is not a Hub address. Write hf:OWNER/REPO[@REVISION][/FILE].")
    repo, revision, file = match[1], match[2] and unquote(match[2]), match[3]
    if file and not file.lower().endswith(_SUFFIXES):
        raise InputError(f"{address} names no weights. Name a {', '.join(_SUFFIXES)} file.")
    advice = (
        f"Check the name. Or download the weights from https://huggingface.co/{repo} by other "
        "means, and give the file's path in place of this address."
    )
    with _fetching(f"the weights of {repo}", address, advice):
        names, licence = _look_up(repo, revision)
        file = file or _choose_file(address, names)
        path = Path(hub.hf_hub_download(repo, file, revision=revision))
        beside = weight_files(path) if file.lower().endswith(".onnx") else []
        if path.name == WEIGHTS_FILE:
            beside = [*beside, DESCRIPTION_FILE]
        for name in beside:
            if (name := str(PurePosixPath(file).parent / name)) in names:
                hub.hf_hub_download(repo, name, revision=revision)
    licence = _remembered(licence, path.parents[file.count("/")])
    remark(licence_line(repo, licence))
    return path, licence


def licence_line(name: str, licence: str | None) -> str:
    if licence is None:
        return f"The licence of {name} is not known here. Many face models are for research only."
    is_limited = re.search(r"\bnc\b|non.?commercial", licence, re.IGNORECASE)
    return f"Licence of {name}: {licence}{', which forbids commercial use' if is_limited else ''}."


@contextmanager
def _fetching(what: str, name: str, advice: str) -> Iterator[None]:
    source = "the Hub's cache" if constants.HF_HUB_OFFLINE else constants.ENDPOINT
    remark(f"Fetching {what} from {source}.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The errors of its HTTP library share no base class with its own.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        # A download reports the server's error as a file that the cache lacks.
        answer = getattr(error, "response", getattr(error.__cause__, "response", None))
        status = getattr(answer, "status_code", 0)
        if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise PassingError(
                f"{name} could not be fetched: the Hub is busy or down, and answered {status}. "
                "Try again later."
            ) from error
        if isinstance(error, GatedRepoError):
            advice = "Accept its terms on the Hub, and set HF_TOKEN or run `hf auth login`."
        raise InputError(f"{name} could not be fetched ({cause})\n{advice}") from error


def _look_up(repo: str, revision: str | None) -> tuple[list[str], str | None]:
    """The repository's files and licence; or, with the Hub out of reach, the cached files."""
    try:
        info = hub.HfApi().model_info(repo, revision=revision, timeout=30)
    except Exception:
        with suppress(FileNotFoundError):
            folder = Path(
                hub.snapshot_download(
                    repo, revision=revision, local_files_only=True, allow_patterns=[]
                )
            )
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*")], None
        raise
    return [file.rfilename for file in info.siblings or []], _licence_in(info.card_data or {})


def _licence_in(card: Any) -> str | None:
    licence = card.get("license_name") or card.get("license")
    return str(licence) if licence else None


def _remembered(licence: str | None, snapshot: Path) -> str | None:
    """It is kept in the Hub's cache, so that it goes wherever that does."""
    note = snapshot.parents[1] / f"licence-{snapshot.name}.txt"
    if licence:
        with suppress(OSError):
            note.write_text(licence, "utf-8")
        return licence
    if note.is_file():
        return note.read_text("utf-8")
    with suppress(Exception):  # Another program has fetched the card, which may hold anything.
        return _licence_in(hub.metadata_load(snapshot / "README.md"))
    return None


def _choose_file(address: str, names: list[str]) -> str:
    names = [name for name in names if not _OTHER_TASKS.search(PurePosixPath(name).name)]
    for form in _FORMS:
        found = sorted(name for name in names if name.lower().endswith(form))
        if len(found) == 1 or WEIGHTS_FILE in found:
            return found[0] if len(found) == 1 else WEIGHTS_FILE
        if found:
            raise InputError(
                f"{address} has several weight files: {', '.join(found[:20])}. Name one, as in "
                f"{address.rstrip('/')}/{found[0]}"
            )
    raise InputError(
        f"{address} has no {', '.join(_SUFFIXES)} file that is named like a face embedding model. "
        "Check the address, or add the file's name to it."
    )
