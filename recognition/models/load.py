"""One way in for every kind of saved model."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from recognition.backbones import (
    ONNX,
    PIXEL_KEYS,
    Backbone,
    Pixels,
    allowing_code,
    build_backbone,
    check_allowed,
    complete_spec,
)
from recognition.data import ImageSet
from recognition.errors import InputError, about
from recognition.files import cache_home, sha256_of, write_text_atomically
from recognition.models.description import Facts, Origin, StoredModel, joined_licences
from recognition.models.folder import (
    DESCRIPTION_FILE,
    WEIGHTS_FILE,
    checkpoints_in,
    latest_model_folder,
    plain_weights,
    read_model_folder,
)
from recognition.models.hub import fetch, is_hub_address
from recognition.models.importers import import_weights
from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.runtime import has_cuda, weight_files
from recognition.models.onnx.trainable import OnnxNetwork, trainable_form
from recognition.models.pixels import (
    CONVENTIONS,
    FEWEST_FACES,
    MOST_FACES,
    gives_all_alike,
    pixels_by_faces,
    pixels_by_portraits,
)
from recognition.models.recommended import better_than_last
from recognition.models.remote import model_path
from recognition.storage import fetched, is_url
from recognition.terminal import remark

_FIRST_STEP = "step-00000000"


@dataclass(frozen=True)
class OpenedModel:
    network: Backbone  # in eval mode, on the CPU
    spec: dict[str, Any] | None  # the arguments of `build_backbone`; None for ONNX
    facts: Facts
    path: Path  # the local file or folder
    first_guess: Pixels | None = None  # if its file does not say its pixels, what it suggests

    def network_on(self, device: torch.device) -> Backbone:
        """Where onnxruntime has no CUDA, PyTorch runs an ONNX graph on the GPU if it can."""
        self.check_usable()
        if isinstance(self.network, OnnxModel) and device.type == "cuda" and not has_cuda():
            with suppress(InputError):
                network, size = trainable_form(self.network).to(device), self.network.image_size
                with torch.no_grad():
                    network(torch.zeros(2, 3, size, size, device=device))
                return network
        return self.network.to(device)

    def check_usable(self) -> None:
        """Under wrong pixels, a model takes everybody for one person."""
        if self.facts.pixels_are_assumed and gives_all_alike(self.network):
            raise InputError(
                f"{self.path} gives nearly the same embedding for every face, with "
                f"{self.network.pixels}. Check that it is a trained face model. If so, state "
                "its makers' pixels: `recognition import FILE OUT --mean R G B --std R G B`. Or "
                "find them from labelled faces: `recognition import FILE OUT --calibrate SET`."
            )

    def digest(self) -> str:
        """Tells whether two models give the same embeddings."""
        if self.spec is None:
            weights = sha256_of(self.path)
        else:
            content = safetensors.torch.save(plain_weights(self.network))
            weights = hashlib.sha256(content).hexdigest()
        return f"{weights[:32]}, {self.network.pixels}"

    def whole_digest(self) -> str:
        """Also of the files beside an ONNX graph that hold its weights."""
        names = [] if self.spec else weight_files(self.path)
        return ", ".join([self.digest(), *(sha256_of(self.path.parent / name) for name in names)])

    @property
    def takes_other_pixels(self) -> bool:
        """An ONNX file of ours has its conversion in its graph."""
        return not getattr(self.network, "description", None)

    def with_pixels(self, pixels: Pixels) -> "OpenedModel":
        """It shares its network with this one."""
        self.network.pixels = pixels
        spec = self.spec and complete_spec(self.spec | asdict(pixels))
        facts = replace(self.facts, thresholds=(), pixels_are_assumed=False)
        return replace(self, spec=spec, facts=facts, first_guess=None)

    def assuming(self, pixels: Pixels) -> "OpenedModel":
        """`with_pixels`, where those are still no more than likely."""
        if str(pixels) == str(self.network.pixels):
            return self
        return replace(self.with_pixels(pixels), facts=self.facts, first_guess=self.first_guess)

    def tried_on(self, images: ImageSet) -> "OpenedModel":
        """If its pixels are unknown, with those that do best on some of these aligned faces."""
        if self.first_guess is None:
            return self
        size, faces = self.network.image_size, []
        for index in range(0, len(images), -(-len(images) // MOST_FACES)):
            with suppress(InputError):  # Whoever reads them all reports it.
                faces.append(images.image(index, size, if_larger="It is no aligned face."))
        if len(faces) < FEWEST_FACES:
            return self
        pixels = pixels_by_faces(self.network, torch.stack(faces))
        if str(pixels) != str(self.network.pixels):
            remark(f"On the faces of {images.source}, {self.path} does better with {pixels}.")
        return self.assuming(pixels)

    def as_in(self, digest: str | None) -> "OpenedModel":
        """If its pixels are unknown, with those under which it had this digest."""
        if self.first_guess is None or digest is None:
            return self
        weights, *rest = digest.split(", ")
        fitting = [pixels for pixels in CONVENTIONS if str(pixels) in rest]
        is_same = fitting and self.digest().startswith(weights)
        return self.assuming(fitting[0]) if is_same else self


def load_model(path: str | os.PathLike[str], *, allow_code: Iterable[str] = ()) -> Backbone:
    """A model in eval mode on the CPU: float NCHW RGB in [-1, 1] in, embeddings out.

    It has `.image_size` and `.embedding_dim`. `path` is a run's folder, a checkpoint, a model
    folder, published weights, an ONNX file or hf:OWNER/REPO. Only the last downloads anything, and
    no code that comes with a model is run. A model of your own class loads only if `allow_code`
    names it, as MODULE.CLASS.
    """
    with allowing_code(allow_code):
        return open_model(path).network_on(torch.device("cpu"))


def open_model(
    model: str | os.PathLike[str], pixels: Mapping[str, Any] | None = None, warn: bool = True
) -> OpenedModel:
    """`pixels` has those of `PIXEL_KEYS` that the caller knows better than the file."""
    path, licence = fetch(os.fspath(model)) if is_hub_address(model) else (_local(model), None)
    spec = None
    if (path / "model.onnx").is_file() and not latest_model_folder(path):  # A bundle's folder.
        path /= "model.onnx"
    if best := better_than_last(path):
        kind = ", which is the starting model" if best.resolve().name == _FIRST_STEP else ""
        remark(
            f"Using {best}{kind}. The run's last step did not prove better in verification. "
            f"To use the last step anyway, name {latest_model_folder(path)}."
        )
        path = best
    elif (newest := latest_model_folder(path)) in checkpoints_in(path).values():
        remark(f"Using {newest}, as the run has not finished.")
    network: Backbone
    if path.suffix.lower() == ".onnx" and path.is_file():
        network = onnx_model = OnnxModel(path, pixels)
        facts, is_guessed = onnx_model.facts, onnx_model.has_guessed_pixels
    else:
        stored = _read(path)
        check_allowed(stored.spec, model)
        spec = {**stored.spec, **(pixels or {})}
        network = _build(path, spec, stored.weights)
        facts = stored.facts
        # A model of ours goes on giving the embeddings that it gave when it was stored.
        is_ours = facts.lineage or latest_model_folder(path)
        is_guessed = facts.pixels_are_assumed and not (pixels or is_ours)
        if str(network.pixels) != str(_pixels_of(stored.spec)):
            facts = replace(facts, thresholds=())
        spec = complete_spec(spec)
    is_assumed = facts.pixels_are_assumed and not pixels
    licence, lineage = joined_licences(licence, facts.licence), facts.lineage
    if is_hub_address(model):
        lineage += (Origin("fetched", os.fspath(model).removeprefix("hf:"), licence),)
    elif not lineage and path.is_file() and not getattr(network, "description", None):
        lineage = (Origin("imported", path.name, licence),)
    facts = Facts(facts.thresholds, licence, is_assumed, lineage)
    opened = OpenedModel(network.eval(), spec, facts, path, network.pixels if is_guessed else None)
    if is_guessed:
        opened = opened.assuming(_remembered_trial(opened))
    if is_assumed and warn:
        remark(
            f"The pixels that {model} takes are assumed, so it gets {network.pixels}. To settle "
            "them, run `recognition import FILE OUT --calibrate SET` on its makers' file, or "
            "`recognition import FILE OUT --color-order ORDER --mean R G B --std R G B`."
        )
    return opened


def _local(model: str | os.PathLike[str]) -> Path:
    """At a URL, the files of others' formats are fetched here. Ours are as they are read."""
    path = model_path(model)
    if is_url(model) and not latest_model_folder(path):
        inner = (fetched(path / name) for name in ("model.onnx", "model.pt", WEIGHTS_FILE))
        file = path if path.is_file() else next(filter(Path.is_file, inner), None)
        if file and file.suffix.lower() == ".onnx":
            for name in weight_files(file):
                fetched(file.parent / name)
    return path


def _remembered_trial(model: OpenedModel) -> Pixels:
    """The trial takes a large network many seconds, so its result is cached."""
    key = hashlib.sha256(model.whole_digest().encode()).hexdigest()[:32]
    file = cache_home() / "pixels-1" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        order, mean, std = json.loads(file.read_bytes())
        return Pixels(order, tuple(mean), tuple(std))
    pixels = pixels_by_portraits(model.network)
    with suppress(OSError):
        write_text_atomically(file, json.dumps(astuple(pixels)))
    return pixels


def as_trainable(model: OpenedModel) -> OpenedModel:
    """With a spec, and a network that PyTorch runs."""
    if not isinstance(network := model.network, OnnxModel):
        return model
    spec = {"name": ONNX, "embedding_dim": network.embedding_dim, "image_size": network.image_size}
    spec |= {} if str(network.pixels) == str(Pixels()) else asdict(network.pixels)
    with about(model.path):
        return replace(model, network=trainable_form(network), spec=complete_spec(spec))


def weights_difference(backbone: nn.Module, weights: Mapping[str, Tensor]) -> str | None:
    """The first way in which the weights do not fit, in words."""
    expected = backbone.state_dict()
    for name, tensor in expected.items():
        if name not in weights:
            if not name.endswith("num_batches_tracked"):  # Converters often drop these counters.
                return f"it lacks {name}"
        elif weights[name].shape != tensor.shape:
            return f"its {name} has shape {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
    return next((f"it also has {name}" for name in weights if name not in expected), None)


def empty_backbone(spec: Mapping[str, Any]) -> Backbone:
    """Without storage, so that nothing is drawn or allocated before the shapes are known to fit."""
    # timm's models compute buffers that are not saved, or their layers' settings, from tensors.
    # A user's may too.
    device = "cpu" if spec["name"] in ("timm", "edgeface") or "type" in spec else "meta"
    offline = {**spec, "pretrained": False} if "pretrained" in spec else spec
    with torch.random.fork_rng(devices=[]), torch.device(device):
        return build_backbone(**offline)


def _pixels_of(spec: Mapping[str, Any]) -> Pixels:
    return Pixels(**{key: spec[key] for key in PIXEL_KEYS if key in spec})


def _read(path: Path) -> StoredModel:
    if folder := latest_model_folder(path):
        return read_model_folder(folder)
    for file in (path, path / "model.pt", path / WEIGHTS_FILE):
        if file.is_file():
            return import_weights(file)
    problem = "holds no model and no checkpoint" if path.exists() else "does not exist"
    raise InputError(
        f"{path.absolute()} {problem}. A model is a run's folder, a checkpoint, a folder with "
        f"{DESCRIPTION_FILE}, a .pt, .ckpt, .safetensors or .onnx file, or hf:OWNER/REPO."
    )


def _build(path: Path, spec: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Backbone:
    with about(path):
        is_graph = spec["name"] == ONNX
        backbone = OnnxNetwork.restored(spec, weights) if is_graph else empty_backbone(spec)
    if difference := weights_difference(backbone, weights):
        raise InputError(
            f"{path} differs from the {spec['name']} that it resembles: {difference}. If it is a "
            "variant of that network, export it to ONNX with the code that trained it. If those "
            "are training state, save the network's own state_dict() alone."
        )
    if next(backbone.parameters()).is_meta:
        backbone.to_empty(device="cpu")
    no_batches = torch.tensor(0)
    backbone.load_state_dict({key: weights.get(key, no_batches) for key in backbone.state_dict()})
    return backbone
