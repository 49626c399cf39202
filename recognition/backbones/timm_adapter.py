"""Any timm model as a backbone: its pooled features, then a projection and BatchNorm."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from recognition.backbones.base import Backbone, fixed_scale_batch_norm
from recognition.errors import InputError, import_extra

# An architecture and an optional tag. timm would fetch a name such as "hf-hub:owner/model".
_MODEL_NAME = re.compile(r"\w+(\.[\w-]+)?", re.ASCII)


class TimmBackbone(Backbone):
    """`pretrained` is True to download timm's weights, or the path of a file that holds them."""

    def __init__(
        self,
        *,
        embedding_dim: int = 512,
        image_size: int = 112,
        dropout: float = 0.0,
        activation_checkpointing: bool = False,
        model: str = "resnet18",
        pretrained: bool | str = False,
    ) -> None:
        super().__init__(embedding_dim, image_size, activation_checkpointing)
        self.network = _create(model, pretrained, image_size)
        # From our [-1, 1] to the normalisation that the network's weights expect.
        mean, std = (
            torch.tensor(self.network.pretrained_cfg.get(key, 0.5)).view(1, -1, 1, 1)
            for key in ("mean", "std")
        )
        self.input_scale = nn.Buffer(0.5 / std)
        self.input_shift = nn.Buffer((0.5 - mean) / std)
        self.dropout = nn.Dropout(dropout)
        self.projection = nn.Linear(self._try_network(model), embedding_dim, bias=False)
        self.embedding_norm = fixed_scale_batch_norm(embedding_dim)
        if activation_checkpointing:
            self._enable_checkpointing(model)

    def extract(self, images: Tensor) -> Tensor:
        features = self.network(images * self.input_scale + self.input_shift)
        return self.dropout(features.flatten(1))

    def project(self, features: Tensor) -> Tensor:
        return self.embedding_norm(self.projection(features))

    def _try_network(self, model: str) -> int:
        """Return the number of features, and freeze parameters that they do not depend on."""
        self.network.eval()
        with torch.enable_grad():
            try:
                features = self.extract(torch.zeros(1, 3, self.image_size, self.image_size))
            except (AssertionError, RuntimeError, ValueError) as error:
                raise _wrong_size(model, self.image_size, error) from error
            if features.requires_grad:
                features.sum().backward()
                for parameter in self.network.parameters():
                    parameter.requires_grad_(parameter.grad is not None)
                    parameter.grad = None
        self.network.train()
        return features.shape[1]

    def _enable_checkpointing(self, model: str) -> None:
        refusal = f"backbone.activation_checkpointing is not available for timm's {model}"
        if any(name.endswith("running_mean") for name, _ in self.network.named_buffers()):
            raise InputError(
                f"{refusal}: timm would update its BatchNorm statistics twice a step. "
                "Turn it off, and raise train.accumulate to save memory."
            )
        try:
            self.network.set_grad_checkpointing(True)
        except (AssertionError, AttributeError, NotImplementedError) as error:
            raise InputError(f"{refusal}. Turn it off.") from error


def _wrong_size(model: str, image_size: int, error: Exception) -> InputError:
    return InputError(
        f"timm's {model} does not take images of {image_size}×{image_size} ({error}). "
        "Set backbone.image_size to a size that it was made for, such as 224."
    )


def _create(model: str, pretrained: bool | str, image_size: int) -> Any:
    timm = import_extra("timm", "timm")
    if not _MODEL_NAME.fullmatch(model) or not timm.is_model(model):
        raise InputError(
            f"backbone.model is {model!r}, which is not an architecture of timm "
            f"{timm.__version__}. Use a name from timm.list_models(), such as resnet18 or "
            "convnext_tiny.fb_in22k. Hub addresses and paths are not accepted."
        )
    options: dict[str, Any] = {"pretrained": bool(pretrained), "num_classes": 0}
    if isinstance(pretrained, str):
        file = Path(pretrained).expanduser().absolute()
        if not file.is_file():
            raise InputError(f"backbone.pretrained: {file} is not a file. Give one, true or false.")
        options["pretrained_cfg_overlay"] = {"file": str(file)}
    try:
        try:
            return timm.create_model(model, img_size=image_size, **options)
        except TypeError:  # Only models whose shapes depend on the size take it.
            return timm.create_model(model, **options)
    except AssertionError as error:
        raise _wrong_size(model, image_size, error) from error
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError, SafetensorError) as error:
        raise InputError(
            f"timm cannot create {model} with pretrained={pretrained}: {str(error)[:500]}\n"
            "Without a network, set backbone.pretrained to a file with this model's weights."
        ) from error
