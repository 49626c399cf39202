"""Our own format: a folder with model.safetensors and model.json."""

import errno
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from recognition.errors import InputError
from recognition.files import sha256_of, write_text_atomically
from recognition.models.description import (
    Description,
    Facts,
    StoredModel,
    Threshold,
    parse_description,
)
from recognition.storage import fetched

WEIGHTS_FILE = "model.safetensors"
DESCRIPTION_FILE = "model.json"
# A checkpoint is written before it is verified. This is its description with what that found.
THRESHOLDS_FILE = "thresholds.json"
FINAL_MODEL, CHECKPOINTS = "model", "checkpoints"  # in a run's folder
BEST, BEST_RECORD = "best", "best.json"  # likewise: a link, and a file that says the same


def plain_weights(backbone: nn.Module) -> dict[str, Tensor]:
    """A copy of the state dict on the CPU, in the standard memory layout."""
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in backbone.state_dict().items()
    }


def save_model(
    folder: str | os.PathLike[str],
    backbone: nn.Module,
    spec: Mapping[str, Any],
    facts: Facts = Facts(),
) -> None:
    """Write a backbone made by `build_backbone(**spec)` into an existing folder.

    Equal weights give equal bytes. Pass the backbone itself, not a DDP or compiled wrapper.
    """
    save_weights(folder, plain_weights(backbone), spec, facts)


def save_weights(
    folder: str | os.PathLike[str],
    tensors: dict[str, Tensor],
    spec: Mapping[str, Any],
    facts: Facts = Facts(),
) -> None:
    """`save_model`, from a backbone's `plain_weights`."""
    description = Description.of(spec, facts)
    weights = Path(folder, WEIGHTS_FILE)
    save_tensors(weights, tensors)
    text = replace(description, weights_sha256=sha256_of(weights)).as_json(indent=2)
    Path(folder, DESCRIPTION_FILE).write_text(text + "\n", "utf-8")


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    path.touch()  # The library ignores the umask, and hides a full disk in an error of its own.
    mode, plain = path.stat().st_mode, {key: rows.contiguous() for key, rows in tensors.items()}
    try:
        safetensors.torch.save_file(plain, path)
    except safetensors.SafetensorError as error:
        number = int(str(error).partition("os error ")[2].partition(")")[0] or errno.EIO)
        raise OSError(number, os.strerror(number), str(path)) from error
    with suppress(PermissionError):  # SMB has no modes.
        path.chmod(mode)


def add_thresholds(folder: Path, thresholds: tuple[Threshold, ...]) -> None:
    """To a checkpoint, whose own files never change."""
    description = read_description(folder)
    verified = replace(description, facts=replace(description.facts, thresholds=thresholds))
    write_text_atomically(folder / THRESHOLDS_FILE, verified.as_json(indent=2) + "\n")


def read_description(folder: Path) -> Description:
    return parse_description((folder / DESCRIPTION_FILE).read_bytes(), folder / DESCRIPTION_FILE)


def checkpoints_in(run: Path) -> dict[int, Path]:
    """By step, the newest first."""
    paths = (
        path for path in run.glob(f"{CHECKPOINTS}/*") if re.fullmatch("step-[0-9]+", path.name)
    )
    return dict(sorted(((int(path.name[5:]), path) for path in paths), reverse=True))


def best_model_in(run: Path) -> Path | None:
    """By the link, or by the record where the storage or a copy has no links."""
    places = [run / BEST]
    with suppress(OSError, ValueError, LookupError, TypeError):
        recorded = json.loads((run / BEST_RECORD).read_bytes())["model"]
        if re.fullmatch(r"checkpoints/step-[0-9]+(/average)?|inherited", recorded):
            # A copy of the run may have turned the link into a folder, which has since gone stale.
            places.insert(1 if places[0].is_symlink() else 0, run / recorded)
    return next((place for place in places if (place / DESCRIPTION_FILE).is_file()), None)


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "manifest.json").is_file()


def latest_model_folder(path: str | os.PathLike[str]) -> Path | None:
    """The folder with the model that `path` stands for, or None if it is not one of ours.

    For a run's folder, that is its `model/` or else its newest checkpoint.
    """
    path = Path(path).expanduser()
    if path.name in (WEIGHTS_FILE, DESCRIPTION_FILE) and path.is_file():
        path = path.parent
    if path.name == BEST and not path.is_symlink() and (not path.exists() or _is_checkpoint(path)):
        path = best_model_in(path.parent) or path
    candidates = [path, path / FINAL_MODEL, *checkpoints_in(path).values()]
    return next((folder for folder in candidates if (folder / DESCRIPTION_FILE).is_file()), None)


def read_model_folder(folder: Path) -> StoredModel:
    described, weights = folder / DESCRIPTION_FILE, fetched(folder / WEIGHTS_FILE)
    description = read_description(folder)
    advice = "Copy the folder again, or name another checkpoint."
    if description.spec is None:
        raise InputError(f"{described} names no backbone. {advice}")
    if not weights.is_file():
        raise InputError(f"{weights} is missing. {advice}")
    if sha256_of(weights) != description.weights_sha256:
        raise InputError(
            f"{weights} is damaged: its checksum is not the one in {DESCRIPTION_FILE}. {advice}"
        )
    facts = description.facts
    if (later := folder / THRESHOLDS_FILE).is_file():
        verified = parse_description(later.read_bytes(), later)
        facts = verified.facts if verified.weights_sha256 == description.weights_sha256 else facts
    is_untrained = folder.resolve().name == "step-00000000"
    if is_untrained and facts.lineage and facts.lineage[-1].step == "fine-tuned":
        facts = replace(facts, lineage=facts.lineage[:-1])  # It is still the starting model.
    try:
        return StoredModel(description.spec, safetensors.torch.load_file(weights), facts)
    except safetensors.SafetensorError as error:
        raise InputError(f"{weights} is damaged ({error}). {advice}") from error
