"""A trainer's state to and from a checkpoint's files. None of it holds a collective."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recognition.distributed import rank
from recognition.errors import InputError
from recognition.models import save_model
from recognition.models.folder import DESCRIPTION_FILE, WEIGHTS_FILE
from recognition.training.checkpoint.format import (
    CLASSES_FILE,
    TRAINER_FILE,
    CheckpointReader,
    FileRecords,
    record_file,
    write_rows,
    write_tensors,
)
from recognition.training.step.guard import StepGuard
from recognition.training.step.trainer import Trainer


def scalars_of(trainer: Trainer) -> dict[str, Any]:
    """The step is also the data's position, and all randomness derives from it."""
    return {"step": trainer.steps_done, "guard": asdict(trainer.guard)}


def write_state(
    folder: Path, trainer: Trainer, backbone_spec: Mapping[str, Any], class_names: Path
) -> FileRecords:
    """This rank's centres. Rank 0 adds what all ranks share, with its own BatchNorm statistics."""
    records = write_rows(folder, _first_row(trainer), _rows_of(trainer))
    if rank() != 0:
        return records
    if not all(tensor.isfinite().all() for tensor in trainer.backbone.state_dict().values()):
        raise InputError(
            f"The backbone's weights are not finite at step {trainer.steps_done}, so they are not "
            "saved. Start a new run with a lower optimizer.lr; init_from can name a checkpoint."
        )
    save_model(folder, trainer.backbone, backbone_spec)
    shutil.copyfile(class_names, folder / CLASSES_FILE)
    for name in (WEIGHTS_FILE, DESCRIPTION_FILE, CLASSES_FILE):
        records |= record_file(folder / name)
    tensors = {f"margin/{key}": value for key, value in trainer.head.margin.state_dict().items()}
    for name, parameter in trainer.backbone.named_parameters():
        for key, value in trainer.optimizer.state.get(parameter, {}).items():
            if value is not None:
                tensors[f"optimizer/{name}/{key}"] = value
    return records | write_tensors(folder / TRAINER_FILE, tensors)


def read_state(reader: CheckpointReader, trainer: Trainer) -> None:
    """Overwrites the whole state, so a failed attempt can be followed by another."""
    if rank() == 0:
        reader.verify(CLASSES_FILE)
        reader.verify(DESCRIPTION_FILE)
    trainer.backbone.load_state_dict(reader.tensors(WEIGHTS_FILE))
    reader.read_rows(_first_row(trainer), _rows_of(trainer))

    margin: dict[str, Tensor] = {}
    states: dict[int, dict[str, Tensor]] = {}
    parameters = dict(trainer.backbone.named_parameters())
    in_order = [own for group in trainer.optimizer.param_groups for own in group["params"]]
    numbers = {parameter: number for number, parameter in enumerate(in_order)}
    for path, value in reader.tensors(TRAINER_FILE).items():
        owner, _, rest = path.partition("/")
        if owner == "margin":
            margin[rest] = value
            continue
        name, _, key = rest.rpartition("/")
        parameter = parameters[name]
        if value.dim() and value.shape == parameter.shape:
            # Fused optimizers take the state to be laid out like its parameter.
            value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        states.setdefault(numbers[parameter], {})[key] = value
    trainer.head.margin.load_state_dict(margin)
    trainer.optimizer.load_state_dict({**trainer.optimizer.state_dict(), "state": states})

    trainer.steps_done = reader.manifest["step"]
    guard = StepGuard(**reader.manifest["guard"])
    # With train.precision=auto, another device may need loss scaling, or no longer need it.
    if guard.is_dynamic == trainer.guard.is_dynamic:
        trainer.guard = guard


def _first_row(trainer: Trainer) -> int:
    return trainer.head.shard.start * trainer.head.sub_centers


def _rows_of(trainer: Trainer) -> dict[str, Tensor]:
    return {"centers": trainer.head.centers, **trainer.center_optimizer.row_state}
