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
                f"{path} is not a whole checkpoint of arcface_torch ({type(error).__name__}). It "
                "is missing, damaged, or holds Python objects, which are never unpickled. Copy "
                "every rank's file again, or give model.pt as init_from."
            ) from error


class ArcfaceCheckpoint:
    """Its config is code, and is not read. `settings` stand for what the files do not tell."""

    def __init__(self, folder: Path, dataset: FaceDataset, settings: Mapping[str, Any]) -> None:
        self.folder, ranks = folder, range(len(rank_files_in(folder)))
        self._files = [_RankFile(folder / RANK_FILES.replace("*", str(rank))) for rank in ranks]
        self.first = first = self._files[0]
        if len(steps := {file.step for file in self._files}) > 1:
            raise InputError(
                f"{folder} mixes files of the steps {sorted(steps)}. Keep those of one save."
            )
        self._row_of_class = self._rows_of(dataset)
        told: dict[str, Any] = {"optimizer.name": "adamw" if "betas" in first.group else "sgd"}
        told |= {f"optimizer.{key}": first.group.get(key) for key in ("momentum", "weight_decay")}
        told |= {"head.weight": 1.0, "head.sub_centers": 1, "adapter.name": "none"}
        self.manifest: dict[str, Any] = {"step": first.step, "settings": {**settings, **told}}

    def tensors(self, name: str) -> dict[str, Tensor]:
        return self.first.weights if name == WEIGHTS_FILE else self.first.optimizer

    def read_rows(self, first_row: int, targets: Mapping[str, Tensor]) -> None:
        rows = self._row_of_class[first_row:][: len(targets["centers"])]
        for file in self._files:
            (here,) = ((rows >= 0) & (rows < len(file.rows["centers"]))).nonzero(as_tuple=True)
            for key, target in targets.items():
                target[here] = file.rows[key][rows[here]].to(target)
            rows = rows - len(file.rows["centers"])

    def _rows_of(self, dataset: FaceDataset) -> Tensor:
        """A record's label is its row, and folders are numbered in the order of their names."""
        names, count = dataset.class_names, sum(len(file.rows["centers"]) for file in self._files)
        if dataset.format == "folders of identities":
            if len(names) == count:
                return torch.tensor(sorted(range(count), key=names.__getitem__)).argsort()
        elif len(names) == count:
            return torch.arange(count)
        elif all(name.isdecimal() and int(name) < count for name in names):
            return torch.tensor([int(name) for name in names])
        raise InputError(
            f"{self.folder} has {count:,} centres in {len(self._files)} file(s), which do not fit "
            f"the {len(names):,} identities of {dataset.source}. Copy every rank's file, and name "
            "the set that it was trained on. A later continue_from can change the data."
        )
