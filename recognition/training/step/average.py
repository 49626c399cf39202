"""A moving average of the backbone's weights, which training itself never reads."""

import copy
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from recognition.backbones import Backbone


class Average:
    def __init__(self, backbone: Backbone, decay: float) -> None:
        self._backbone, self._decay = backbone, decay
        self._weights = {
            name: weight.detach()
            for name, weight in backbone.named_parameters()
            if weight.requires_grad
        }
        self._means = {name: weight.clone() for name, weight in self._weights.items()}

    def update(self, step: int, unless: Tensor) -> None:
        # Lower at first, so that a young run's average is not mostly its random start.
        decay = min(self._decay, (1 + step) / (10 + step))
        means = list(self._means.values())
        moves = torch._foreach_sub(list(self._weights.values()), means)
        torch._foreach_mul_(moves, ~unless * (1 - decay))
        torch._foreach_add_(means, moves)

    @torch.no_grad()
    def network(
        self, batches: Iterable[Tensor], embed: Callable[[Tensor, Backbone], Tensor]
    ) -> Backbone:
        """BatchNorm is measured anew, as its running statistics belong to other weights."""
        network = copy.deepcopy(self._backbone).train()
        for name, mean in self._means.items():
            network.get_parameter(name).copy_(mean)
        norms = [
            layer
            for layer in network.modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
        ]
        network.eval()  # Dropout would widen the variances beyond those in use.
        for count, images in enumerate(batches if norms else (), start=1):
            for norm in norms:
                norm.train().momentum = 1 / count
            embed(images, network)
        return network.eval()

    def state_dict(self) -> dict[str, Tensor]:
        return self._means

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """After the backbone's. Where the checkpoint has no average, it starts from there."""
        for name, mean in self._means.items():
            mean.copy_(state.get(name, self._weights[name]))
