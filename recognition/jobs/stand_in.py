"""A run's network for `recognition plan`: it has the shapes, and computes nothing if it can."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from recognition.backbones import ONNX
from recognition.config import Config
from recognition.models.load import empty_backbone
from recognition.training import memory
from recognition.training.build import adapt, optimizer_bytes, state_bytes_a_value
from recognition.training.losses.pairs import PairLoss
from recognition.training.start.models import open_teaching, with_start

T = TypeVar("T")
_BYTES_TO_NAME_A_TENSOR = 100  # in the header of a safetensors file
_MANIFEST_BYTES = 6000


class StandIn:
    def __init__(self, config: Config) -> None:
        without_images = replace(config, teacher=replace(config.teacher, data=None))
        teaching = open_teaching(without_images)
        self.teacher = teaching.model.network if teaching else None
        chosen, start = with_start(config, teaching, {}, [], None)  # type: ignore[arg-type]
        self.config = chosen
        if start and chosen.backbone["name"] == ONNX:
            self.backbone = copy.deepcopy(start.network).requires_grad_()
        else:
            self.backbone = empty_backbone(chosen.backbone)
        if any(weight.is_meta for weight in self.backbone.parameters()):
            self.backbone.to_empty(device="cpu")  # Pages that nothing writes to take no memory.
        self._model_bytes = _stored_bytes(self.backbone)
        adapt(self.backbone, chosen)
        self.backbone.train()

    def traced(self, dtype: torch.dtype) -> memory.Trace:
        return _by_shapes(lambda: memory.trace_in_place(self.backbone, dtype))

    def operations_an_image(self, recomputes: bool) -> int:
        """A backward pass takes twice the forward one's, and recomputing takes those once more."""
        size = self.backbone.image_size

        def count() -> int:
            # The counter does not know the CPU's fused attention.
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                self.backbone(torch.zeros(2, 3, size, size))
            return counter.get_total_flops() // 2

        with torch.no_grad():
            return (4 if recomputes else 3) * _by_shapes(count)

    def checkpoint_bytes(self, identities: int) -> int:
        return self.copied_bytes(identities) + _MANIFEST_BYTES

    def copied_bytes(self, identities: int) -> int:
        """The state of a rank that has these identities' centres, and all that rank 0 saves."""
        config, head = self.config, self.config.head
        trained = [weight for weight in self.backbone.parameters() if weight.requires_grad]
        weights, state = sum(own.nbytes for own in trained), optimizer_bytes(config, self.backbone)
        of_weights = state + (weights if config.train.average else 0)
        names = _BYTES_TO_NAME_A_TENSOR * len(trained) * of_weights // weights
        size = self._model_bytes + of_weights + names
        if config.adapter.name != "none":  # The model's own file has the adapters merged in.
            size += _stored_bytes(self.backbone)
        if head.weight and head.pair_weight:
            size += _stored_bytes(PairLoss(self.backbone.embedding_dim, head.pair_weight))
        if self.teacher and self.teacher.embedding_dim != self.backbone.embedding_dim:
            size += 4 * self.teacher.embedding_dim * self.backbone.embedding_dim
        values = identities * head.sub_centers * self.backbone.embedding_dim
        return size + values * (4 + state_bytes_a_value(config))


def _stored_bytes(module: nn.Module) -> int:
    return sum(own.nbytes + _BYTES_TO_NAME_A_TENSOR for own in module.state_dict().values())


def _by_shapes(work: Callable[[], T]) -> T:
    """A CPU can take minutes over a pass in half precision, so only the shapes are followed."""
    # A user's network may need the values, and can then fail in any way.
    with suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True):
        return work()
    return work()
