"""A user's module as a backbone."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recognition.backbones.base import Backbone
from recognition.backbones.user_code import import_class, instantiate, takes
from recognition.errors import InputError


class OwnBackbone(Backbone):
    """The class gets `arguments`, and `embedding_dim` and `image_size` if it takes them."""

    def __init__(
        self, name: str, embedding_dim: int, image_size: int, arguments: Mapping[str, Any]
    ) -> None:
        super().__init__(embedding_dim, image_size)
        kind = import_class("backbone", name, nn.Module, "torch.nn.Module")
        sizes = {"embedding_dim": embedding_dim, "image_size": image_size}
        wanted = {key: value for key, value in sizes.items() if takes(kind, key)}
        self.network = instantiate("backbone", kind, {**wanted, **arguments})
        if not list(self.network.parameters()):
            raise InputError(f"backbone: {name} has no parameters. Name a network that can train.")
        images = torch.zeros(2, 3, image_size, image_size)
        self._check_output(name, images)
        self.takes_channels_last = _runs_channels_last(self.network, images)

    def extract(self, images: Tensor) -> Tensor:
        return self.network(images if self.takes_channels_last else images.contiguous())

    def project(self, features: Tensor) -> Tensor:
        return features

    @torch.no_grad()
    def _check_output(self, name: str, images: Tensor) -> None:
        """This pass also gives lazy layers their shapes."""
        try:
            found = self.network.eval()(images)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"backbone: {name} fails on images of shape {tuple(images.shape)}: {error}. Mend "
                "its forward method, or set backbone.image_size."
            ) from error
        self.network.train()
        if not isinstance(found, Tensor) or found.dim() != 2 or len(found) != len(images):
            shown = tuple(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise InputError(
                f"backbone: {name} gives {shown} for 2 images. Return one tensor, with a row for "
                "each image."
            )
        if found.shape[1] != self.embedding_dim:
            raise InputError(
                f"backbone.embedding_dim is {self.embedding_dim}, but {name} gives embeddings of "
                f"{found.shape[1]} numbers. Set backbone.embedding_dim={found.shape[1]}."
            )


@torch.no_grad()
def _runs_channels_last(network: nn.Module, images: Tensor) -> bool:
    """The common `features.view(len(features), -1)` does not."""
    layout: dict[str, Any] = {"memory_format": torch.channels_last}
    try:
        copy.deepcopy(network).eval().to(**layout)(images.contiguous(**layout))
    except RuntimeError:
        return False
    return True
