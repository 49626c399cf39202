"""Models on the Hugging Face Hub: hf:OWNER/REPO[@REVISION][/FILE]. Only weights are fetched."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from recognition.errors import InputError
from recognition.models.folder import DESCRIPTION_FILE, WEIGHTS_FILE
from recognition.printing import remark

_ADDRESS = re.compile(r"hf:(?://)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
# Where a repository has one model in several forms, the earliest of these is taken.
_FORMS = ((".safetensors",), (".pt", ".pth", ".ckpt", ".bin"), (".onnx",))
_SUFFIXES = tuple(suffix for form in _FORMS for suffix in form)


def is_hub_address(model: str | os.PathLike[str]) -> bool:
    return os.fspath(model).startswith("hf:")


def fetch(address: str) -> tuple[Path, str | None]:
    """The weights' file in the Hub's cache, and their licence if the Hub states one."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise InputError(f"{address} is not a Hub address. Write hf:OWNER/REPO[@REVISION][/FILE].")
    repo, revision, file = match[1], match[2] and unquote(match[2]), match[3]
    if file and not file.lower().endswith(_SUFFIXES):
        raise InputError(f"{address} names no weights. Name a {', '.join(_SUFFIXES)} file.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub
    from huggingface_hub import constants

    source = "the Hub's cache" if constants.HF_HUB_OFFLINE else constants.ENDPOINT
    remark(f"Fetching the weights of {repo} from {source}.")
    try:
        names, licence = _look_up(hub, repo, revision)
        file = file or _choose_file(address, names)
        for name in _companions(file, names):
            hub.hf_hub_download(repo, name, revision=revision)
        path = Path(hub.hf_hub_download(repo, file, revision=revision))
    except InputError:
        raise
    except Exception as error:  # The errors of its HTTP library share no base class with its own.
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{address} could not be fetched ({type(error).__name__}: {cause})\nCheck the name. "
            f"Or download the weights from https://huggingface.co/{repo} by other means, and give "
            "the file's path in place of this address."
        ) from error
    remark(licence_line(repo, licence))
    return path, licence


def licence_line(name: str, licence: str | None) -> str:
    if licence is None:
        return f"The licence of {name} is not known here. Many face models are for research only."
    is_limited = re.search(r"\bnc\b|non.?commercial", licence, re.IGNORECASE)
    return f"Licence of {name}: {licence}{', which forbids commercial use' if is_limited else ''}."


def _look_up(hub: Any, repo: str, revision: str | None) -> tuple[list[str], str | None]:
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
    card = info.card_data or {}
    licence = card.get("license_name") or card.get("license")
    return [file.rfilename for file in info.siblings or []], str(licence) if licence else None


def _choose_file(address: str, names: list[str]) -> str:
    for form in _FORMS:
        found = sorted(name for name in names if name.lower().endswith(form))
        if len(found) == 1 or WEIGHTS_FILE in found:
            return found[0] if len(found) == 1 else WEIGHTS_FILE
        if found:
            raise InputError(
                f"{address} has several weight files: {', '.join(found[:20])}. Name one, as in "
                f"{address.rstrip('/')}/{found[0]}"
            )
    raise InputError(f"{address} has no {', '.join(_SUFFIXES)} file. Check the name.")


def _companions(file: str, names: list[str]) -> list[str]:
    """Our description, or an ONNX file's external weights."""
    path = PurePosixPath(file)
    wanted = [f"{file}.data", f"{file}_data"]
    if path.name == WEIGHTS_FILE:
        wanted = [str(path.with_name(DESCRIPTION_FILE))]
    return [name for name in wanted if name in names]
