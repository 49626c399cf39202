"""EdgeFace (George, 2024): timm's EdgeNeXt, whose classifier gives the embedding."""

from collections import OrderedDict

from torch import Tensor, nn

from recognition.backbones.base import Backbone
from recognition.errors import InputError, import_extra

# By size: timm's name, and the channels of the stem.
ARCHITECTURES = {
    "xxs": ("edgenext_xx_small", 24),
    "xs": ("edgenext_x_small", 32),
    "s": ("edgenext_small", 48),
    "base": ("edgenext_base", 80),
}


def low_rank(inputs: int, outputs: int, ratio: float) -> int:
    return max(2, int(min(inputs, outputs) * ratio))


class EdgeFace(Backbone):
    """A `rank_ratio` above 0 splits each linear layer in two, as the "gamma" models do.

    `low_rank_head` says whether the last one is split too.
    """

    def __init__(
        self,
        *,
        embedding_dim: int = 512,
        image_size: int = 112,
        dropout: float = 0.0,
        activation_checkpointing: bool = False,
        size: str = "xxs",
        rank_ratio: float = 0.0,
        low_rank_head: bool = True,
    ) -> None:
        super().__init__(embedding_dim, image_size, activation_checkpointing)
        if image_size < 32:
            raise InputError(f"backbone.image_size is {image_size}; edgeface needs at least 32.")
        network = import_extra("timm", "timm").create_model(
            ARCHITECTURES[size][0], num_classes=embedding_dim, drop_rate=dropout
        )
        self.stem, self.stages, self.head = network.stem, network.stages, network.head
        if rank_ratio:
            for name, layer in list(self.named_modules()):
                if isinstance(layer, nn.Linear) and (low_rank_head or name != "head.fc"):
                    self.set_submodule(name, _split(layer, rank_ratio))

    def extract(self, images: Tensor) -> Tensor:
        return self.run_blocks(self.stages, self.stem(images))

    def project(self, features: Tensor) -> Tensor:
        return self.head(features)


def _split(layer: nn.Linear, ratio: float) -> nn.Sequential:
    rank = low_rank(layer.in_features, layer.out_features, ratio)
    first = nn.Linear(layer.in_features, rank, bias=False)
    second = nn.Linear(rank, layer.out_features, bias=layer.bias is not None)
    return nn.Sequential(OrderedDict(linear1=first, linear2=second))
