"""A run's state to and from a checkpoint's files. None of it holds a collective."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from recognition.backbones import Backbone
from recognition.distributed import rank, world_size
from recognition.errors import InputError
from recognition.files import atomic_path
from recognition.head.centers import large_zeros
from recognition.models.description import Facts, Threshold, made_from, parse_description
from recognition.models.folder import DESCRIPTION_FILE, WEIGHTS_FILE, plain_weights, save_model
from recognition.models.onnx.trainable import OnnxNetwork
from recognition.runs.arcface_torch import ArcfaceCheckpoint
from recognition.runs.checkpoint_files import CLASSES_FILE, TRAINER_FILE, CheckpointReader, Snapshot
from recognition.runs.plain_state import packed, unpacked
from recognition.training.optimizers import OptimizerState
from recognition.training.step.adapters import has_adapters, without_adapters
from recognition.training.step.trainer import Trainer

_CPU = torch.device("cpu")
_PLAIN_VALUES = "(values)"  # in a rank's own file: what would be in the manifest, as JSON
Source = CheckpointReader | ArcfaceCheckpoint


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...


class RunState:
    """The backbone, the centres, and any number of named objects.

    An object's tensors go to trainer.safetensors as `name/key`, and its other values to the
    manifest under `name`. Rank 0's copy is saved, and of the user's objects every rank's. The step
    is also the position in the data, and all randomness derives from it.
    """

    def __init__(self, trainer: Trainer, backbone_spec: Mapping[str, Any]) -> None:
        self.trainer, self._backbone_spec = trainer, backbone_spec
        self.facts = Facts()  # the licences and the lineage
        self._first_row, self._rows = 0, {}
        self._copies: dict[str, Tensor] = {}
        self._objects: dict[str, Stateful] = {}
        self._differ_by_rank: set[str] = set()
        parameters = dict(trainer.backbone.named_parameters()) | trainer.losses.named_parameters()
        self.add("guard", trainer.guard)
        self.add("optimizer", OptimizerState(trainer.optimizer, parameters))
        for term in trainer.losses.terms:
            self.add(term.state_name, term.stateful, term.differs_by_rank)
        if (head := trainer.head) and trainer.center_optimizer:
            self._first_row = head.shard.start * head.sub_centers
            self._rows = {"centers": head.centers, **trainer.center_optimizer.row_state}
            self.add("margin", head.margin)
            self.add("sampler", head.sampler, differs_by_rank=True)
        if has_adapters(trainer.backbone):
            # The model's own files hold merged weights, from which no rounding leads back.
            self.add("adapted", trainer.backbone)

    def add(self, name: str, owner: Any, differs_by_rank: bool = False) -> None:
        """One without a `state_dict` has nothing to save."""
        if hasattr(owner, "state_dict"):
            self._objects[name] = owner
            if differs_by_rank:
                self._differ_by_rank.add(name)

    def check_can_be_saved(self) -> None:
        """Better now than at the first checkpoint."""
        for name in self._differ_by_rank:
            owner, state = self._objects[name], self._objects[name].state_dict()
            packed(state, name)
            loader = getattr(type(owner), "load_state_dict", None)
            if state and getattr(loader, "__qualname__", "Callback.").startswith("Callback."):
                raise InputError(f"{name} has a state_dict but no load_state_dict. Add that.")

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
            plain, found.tensors = self._packed(self._objects)
            values |= plain
        else:
            plain, found.tensors = self._packed(self._differ_by_rank)
            found.own_file = _file_of(rank())
            if plain:
                text = bytearray(json.dumps(plain).encode())
                found.tensors[_PLAIN_VALUES] = torch.frombuffer(text, dtype=torch.uint8)
        return found

    def _packed(self, names: Iterable[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        values: dict[str, Any] = {}
        tensors: dict[str, Tensor] = {}
        for name in names:
            own_values, own_tensors = packed(self._objects[name].state_dict(), name)
            tensors |= {f"{name}/{key}": tensor for key, tensor in own_tensors.items()}
            if own_values:
                values[name] = own_values
        return values, tensors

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
            facts = parse_description(described.read_bytes(), described).facts
            self.facts = made_from(facts, self.facts)
        weights = reader.tensors(WEIGHTS_FILE)
        if "adapted" not in self._objects:
            self.trainer.backbone.load_state_dict(weights)
        if self._rows and "centers" not in fresh:
            reader.read_rows(self._first_row, self._rows)
        outdated = tuple(f"optimizer/({name})" for name in fresh)
        tensors = reader.tensors(TRAINER_FILE)
        tensors = {path: own for path, own in tensors.items() if not path.startswith(outdated)}
        shared = own = reader.manifest, tensors
        # On another number of ranks, all go on from rank 0's state.
        if reader.manifest.get("ranks") == world_size() and rank() > 0:
            has_file = _file_of(rank()) in reader.manifest["files"]
            of_rank = reader.tensors(_file_of(rank())) if has_file else {}
            plain = of_rank.pop(_PLAIN_VALUES, None)
            if has_file or "line" in reader.manifest:  # Earlier releases saved only rank 0's.
                own = {} if plain is None else json.loads(plain.numpy().tobytes()), of_rank
        for name, owner in self._objects.items():
            saved = _state_of(name, *(own if name in self._differ_by_rank else shared))
            if saved and name not in fresh:
                owner.load_state_dict(saved)
        self.trainer.steps_done = reader.manifest["step"]


def _file_of(number: int) -> str:
    return f"rank-{number:05}.safetensors"


def _state_of(
    name: str, values: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    prefix = f"{name}/"
    own = {
        path[len(prefix) :]: tensor for path, tensor in tensors.items() if path.startswith(prefix)
    }
    return unpacked(values.get(name, {}), own)
