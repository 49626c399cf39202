"""A run's state to and from a checkpoint's files. None of it holds a collective."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from recognition.backbones import Backbone
from recognition.distributed import rank
from recognition.files import atomic_path
from recognition.head.centers import large_zeros
from recognition.models.description import Facts, Threshold, made_from, parse_description
from recognition.models.folder import DESCRIPTION_FILE, WEIGHTS_FILE, plain_weights, save_model
from recognition.models.onnx.trainable import OnnxNetwork
from recognition.runs.arcface_torch import ArcfaceCheckpoint
from recognition.runs.checkpoint_files import CLASSES_FILE, TRAINER_FILE, CheckpointReader, Snapshot
from recognition.training.step.adapters import has_adapters, without_adapters
from recognition.training.step.trainer import Trainer

_CPU = torch.device("cpu")
Source = CheckpointReader | ArcfaceCheckpoint


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...


class RunState:
    """The backbone, the centres, and any number of named objects.

    An object's tensors go to trainer.safetensors as `name/key`, and its other values to the
    manifest under `name`. Rank 0's copy is saved. The step is also the position in the data, and
    all randomness derives from it.
    """

    def __init__(
        self, trainer: Trainer, backbone_spec: Mapping[str, Any], **more: Stateful
    ) -> None:
        self.trainer, self._backbone_spec = trainer, backbone_spec
        self.facts = Facts()  # the licences and the lineage
        self._first_row, self._rows = 0, {}
        self._copies: dict[str, Tensor] = {}
        self._objects: dict[str, Stateful] = {
            "guard": trainer.guard,
            "optimizer": _ByParameterName(
                trainer.optimizer, trainer.backbone, trainer.losses.trained
            ),
            "loss": trainer.losses.trained,
            "pairs": trainer.losses.pairs,
            **more,
        }
        if (head := trainer.head) and trainer.center_optimizer:
            self._first_row = head.shard.start * head.sub_centers
            self._rows = {"centers": head.centers, **trainer.center_optimizer.row_state}
            self._objects["margin"] = head.margin
        if has_adapters(trainer.backbone):
            # The model's own files hold merged weights, from which no rounding leads back.
            self._objects["adapted"] = trainer.backbone
        if trainer.average:
            self._objects["average"] = trainer.average

    @property
    def step(self) -> int:
        return self.trainer.steps_done

    @property
    def snapshot_bytes(self) -> int:
        """What a lasting snapshot takes on this rank."""
        tensors = list(self._rows.values())
        if rank() == 0:
            for owner in (self.trainer.backbone, *self._objects.values()):
                tensors += [
                    value for value in owner.state_dict().values() if isinstance(value, Tensor)
                ]
        return sum(tensor.nbytes for tensor in tensors)

    def reserve_copies(self) -> None:
        """Their memory is touched once and kept: fresh pages can take longer than a whole save."""
        for name, rows in self._rows.items():
            if name not in self._copies:
                self._copies[name] = large_zeros(tuple(rows.shape), rows.dtype, _CPU).zero_()

    def snapshot(self, lasting: bool) -> Snapshot:
        """This rank's part. A `lasting` one stays true while training goes on, until the next."""
        if lasting:
            self.reserve_copies()
            for name, rows in self._rows.items():
                self._copies[name].copy_(rows)
        values: dict[str, Any] = {"step": self.trainer.steps_done}
        found = Snapshot(self._first_row, self._copies if lasting else self._rows, values)
        if rank() == 0:
            found.model = (
                plain_weights(without_adapters(self.trainer.backbone)),
                self._backbone_spec,
                self.facts,
            )
            for name, owner in self._objects.items():
                for key, value in owner.state_dict().items():
                    if isinstance(value, Tensor):
                        found.tensors[f"{name}/{key}"] = value.to(_CPU, copy=True)
                    else:
                        values.setdefault(name, {})[key] = copy.deepcopy(value)
        return found

    def save_model(
        self, network: Backbone, thresholds: tuple[Threshold, ...], folder: Path
    ) -> None:
        """The backbone or its average, as a model folder."""
        with atomic_path(folder) as made:
            made.mkdir()
            facts = replace(self.facts, thresholds=thresholds)
            save_model(made, without_adapters(network), self._backbone_spec, facts)
            if isinstance(network, OnnxNetwork):
                network.write(made / "model.onnx", facts)

    def read(self, reader: Source, fresh: Collection[str] = ()) -> None:
        """Overwrites all but the `fresh` parts, so a failed attempt can be followed by another."""
        if rank() == 0 and isinstance(reader, CheckpointReader):
            reader.verify(CLASSES_FILE)
            described = reader.verify(DESCRIPTION_FILE)
            saved = parse_description(described.read_bytes(), described).facts
            self.facts = made_from(saved, self.facts)
        weights = reader.tensors(WEIGHTS_FILE)
        if "adapted" not in self._objects:
            self.trainer.backbone.load_state_dict(weights)
        if self._rows and "centers" not in fresh:
            reader.read_rows(self._first_row, self._rows)
        tensors = {
            path: tensor
            for path, tensor in reader.tensors(TRAINER_FILE).items()
            if not ("loss" in fresh and path.startswith("optimizer/(loss)"))
        }
        for name, owner in self._objects.items():
            arrays = {
                path.partition("/")[2]: tensors[path]
                for path in tensors
                if path.startswith(f"{name}/")
            }
            saved = reader.manifest.get(name, {}) | arrays
            if (saved or owner is self.trainer.average) and name not in fresh:
                owner.load_state_dict(saved)
        self.trainer.steps_done = reader.manifest["step"]


class _ByParameterName:
    """An optimizer's state as `parameter/key`, which does not depend on its groups' order."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, network: nn.Module, loss: nn.Module
    ) -> None:
        self._optimizer, self._parameters = optimizer, dict(network.named_parameters())
        self._parameters |= loss.named_parameters(prefix="(loss)")

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        in_order = [
            parameter for group in self._optimizer.param_groups for parameter in group["params"]
        ]
        numbers = {parameter: number for number, parameter in enumerate(in_order)}
        states: dict[int, dict[str, Tensor]] = {}
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            if (parameter := self._parameters[name]) not in numbers:
                continue  # A continued run may train fewer.
            if value.dim() and value.shape == parameter.shape:
                # Fused optimizers take the state to be laid out like its parameter.
                value = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            states.setdefault(numbers[parameter], {})[key] = value
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": states})
