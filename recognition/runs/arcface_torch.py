"""The checkpoint in arcface_torch's output folder, read as one of ours is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recognition.data import FaceDataset
from recognition.errors import InputError
from recognition.models.folder import WEIGHTS_FILE

RANK_FILES = "checkpoint_gpu_*.pt"
_POWER_OF_GRADIENT = {"momentum_buffer": 1, "exp_avg": 1, "exp_avg_sq": 2}
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def rank_files_in(path: Path) -> list[Path]:
    """In this folder, or beside this one of them."""
    return list((path.parent if path.match(RANK_FILES) else path).glob(RANK_FILES))


class _RankFile:
    """Its tensors are mapped, so each of our ranks reads only the rows that it takes."""

    def __init__(self, path: Path) -> None:
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            self.step, self.epoch = int(saved["global_step"]), int(saved["epoch"])
            self.weights: dict[str, Tensor] = saved["state_dict_backbone"]
            states = saved["state_optimizer"]["state"]
            self.group, head = saved["state_optimizer"]["param_groups"]
            names = [name for name in self.weights if not name.endswith(_BUFFERS)]
            self.optimizer = {
                f"optimizer/{name}/{key}": torch.as_tensor(value)
                for name, number in zip(names, self.group["params"], strict=True)
                for key, value in states.get(number, {}).items()
                if value is not None
            }
            centers = saved["state_dict_softmax_fc"]["weight"]
            self.rows = {"centers": centers, **states[head["params"][0]]}
            if "step" in self.rows:  # Ours counts for each row.
                self.rows["step"] = torch.as_tensor(self.rows["step"]).expand(len(centers))
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(
                f"{path} cannot be read as a checkpoint of arcface_torch ({type(error).__name__})."
                " It may be missing or cut short, come from a changed trainer, or hold Python "
                "objects, which are never unpickled. Check that every rank's file has arrived "
                "whole, or give model.pt as init_from."
            ) from error


class ArcfaceCheckpoint:
    """Its config is code, and is not read. `settings` stand for what the files do not tell.

    `accumulate` is the run's own number of micro-batches.
    """

    def __init__(
        self, folder: Path, dataset: FaceDataset, settings: Mapping[str, Any], accumulate: int
    ) -> None:
        self.folder, ranks = folder, range(len(rank_files_in(folder)))
        self._files = [_RankFile(folder / RANK_FILES.replace("*", str(rank))) for rank in ranks]
        self.first = first = self._files[0]
        if len(steps := {file.step for file in self._files}) > 1:
            raise InputError(
                f"{folder} mixes files of the steps {sorted(steps)}. Keep those of one save."
            )
        self.numberings = self._numberings(dataset)
        self.row_of_class = self.numberings[0]
        is_adam = "betas" in first.group
        updates = first.epoch * len(dataset) / settings["train.batch_size"]
        self.gradient_acc = _gradient_acc(first, updates, accumulate)
        # SGD's step grows with the summed gradient, and Adam's does not.
        self.rate_factor = 1 if is_adam else self.gradient_acc
        told = {
            "optimizer.name": "adamw" if is_adam else "sgd",
            "optimizer.momentum": first.group.get("momentum"),
            "optimizer.weight_decay": first.group["weight_decay"] / self.rate_factor,
            "head.weight": 1.0,
            "head.sub_centers": 1,
            "adapter.name": "none",
        }
        self.manifest: dict[str, Any] = {
            "step": first.step // self.gradient_acc,
            "settings": {**settings, **told},
        }

    def tensors(self, name: str) -> dict[str, Tensor]:
        if name == WEIGHTS_FILE:
            return self.first.weights
        return {key: self._of_mean(key, value) for key, value in self.first.optimizer.items()}

    def centers(self) -> list[Tensor]:
        """Each rank's rows."""
        return [file.rows["centers"] for file in self._files]

    def read_rows(self, first_row: int, targets: Mapping[str, Tensor]) -> None:
        self.copy_rows(self.row_of_class[first_row:][: len(targets["centers"])], targets)

    def copy_rows(self, rows: Tensor, targets: Mapping[str, Tensor]) -> None:
        for file in self._files:
            (here,) = ((rows >= 0) & (rows < len(file.rows["centers"]))).nonzero(as_tuple=True)
            for key, target in targets.items():
                target[here] = self._of_mean(key, file.rows[key][rows[here]]).to(target)
            rows = rows - len(file.rows["centers"])

    def _of_mean(self, key: str, state: Tensor) -> Tensor:
        """Its optimizer saw the sum of the micro-batches' gradients, and ours sees their mean."""
        power = _POWER_OF_GRADIENT.get(key.rpartition("/")[2])
        return state / self.gradient_acc**power if power else state

    def _numberings(self, dataset: FaceDataset) -> list[Tensor]:
        """The ways in which it may have given each class a row, the likeliest first.

        A record's label is its row, and folders are numbered in the order of their names as text.
        But the set may have been packed or unpacked since.
        """
        names, count = dataset.class_names, sum(map(len, self.centers()))
        as_stored = torch.arange(len(names))
        as_text = torch.tensor(sorted(range(len(names)), key=names.__getitem__)).argsort()
        found = []
        if len(names) == count:
            found = [as_text, as_stored] if dataset.is_by_folder else [as_stored, as_text]
        if all(name.isdecimal() and int(name) < count for name in names):
            found.append(torch.tensor([int(name) for name in names]))
        if not found:
            raise InputError(
                f"{self.folder} has {count:,} centres in {len(self._files)} file(s), which do not "
                f"fit the {len(names):,} identities of {dataset.source}. Copy every rank's file, "
                "and name the set that it was trained on. A later continue_from can change the "
                "data."
            )
        return [
            rows
            for place, rows in enumerate(found)
            if not any(rows.equal(earlier) for earlier in found[:place])
        ]


def _gradient_acc(file: _RankFile, updates_by_epochs: float, accumulate: int) -> int:
    """Its step counts micro-batches. The updates show in its epochs, and in Adam's own count.

    Ours may differ from theirs, as on another number of GPUs. But so may the batch, so the epochs
    alone do not overrule a run that does not accumulate.
    """
    by_epochs = file.step / max(1, updates_by_epochs)
    is_whole = abs(by_epochs - round(by_epochs)) < 0.1 * by_epochs
    if "step" in file.rows:
        by_adam = round(file.step / max(1, float(file.rows["step"][0])))
        if by_adam in (1, accumulate) or (is_whole and by_adam == round(by_epochs)):
            return by_adam
    return round(by_epochs) if is_whole and accumulate > 1 else accumulate
