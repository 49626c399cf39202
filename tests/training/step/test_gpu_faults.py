"""What would go wrong only on a GPU, shown on a CPU or on the meta device."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from recognition.backbones import build_backbone
from recognition.models import as_trainable, open_model
from recognition.training import compiling
from recognition.training.step.network import spare_narrow_shortcuts
from recognition.training.step.trainer import Trainer
from tests.models.weights import exported
from tests.training.start.test_onnx_start import written
from tests.training.step.test_fast_paths import trainer_for


class WithClassToken(nn.Module):
    """`expand` is exported as Equal and Where on a shape, as in timm's ViTs."""

    def __init__(self):
        super().__init__()
        self.patches, self.out = nn.Conv2d(3, 8, 10, 10), nn.Linear(40, 16)
        self.token = nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        return self.out(
            torch.cat([self.token.expand(images.shape[0], -1, -1), tokens], 1).flatten(1)
        )


def test_what_follows_from_an_onnx_graphs_shapes_stays_on_the_host(tmp_path):
    any_batch = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    path = exported(tmp_path / "m.onnx", WithClassToken(), **any_batch)
    network = as_trainable(open_model(path)).network.to("meta")
    for _ in range(2):
        assert network(torch.empty(3, 3, 20, 20, device="meta")).shape == (3, 16)


def graphs_of(network, images):
    graphs = []
    torch._dynamo.reset()
    network(images)
    torch.compile(network, backend=lambda graph, _: graphs.append(graph) or graph)(images)
    return len(graphs)


def test_an_onnx_backbone_is_traced_as_one_graph(tmp_path):
    network = as_trainable(open_model(written(tmp_path / "m.onnx", batch=2))).network
    with mock.patch.object(torch, "compile", partial(torch.compile, fullgraph=True)):
        assert graphs_of(network, torch.zeros(2, 3, 32, 32)) == 1


def test_the_ending_asks_nothing_that_older_tracers_cannot_follow():
    backbone = build_backbone("small", image_size=16)
    with mock.patch("torch.amp.is_autocast_available", side_effect=AssertionError):
        assert backbone(torch.zeros(2, 3, 16, 16)).isfinite().all()


def test_the_compiler_may_not_reorder_random_draws():
    from torch._inductor import config

    with compiling.compiler_settings():
        assert (config.fallback_random, config.reorder_for_peak_memory) == (True, False)


def test_the_compile_check_scales_its_fp16_loss():
    gradients = []

    def watching(network, mode):
        def forward(images):
            embeddings = network(images)
            embeddings.register_hook(lambda gradient: gradients.append(gradient.abs().max()))
            return embeddings

        return forward

    with mock.patch.object(torch, "compile", watching):
        trainer = trainer_for("train.compile=true", "train.precision=fp16")
    unscaled = 1 / (8 * 16)  # The check's loss is a mean of sines.
    assert trainer.guard.scale > 100
    assert float(gradients[0]) == pytest.approx(trainer.guard.scale * unscaled, rel=0.1)


def test_with_cuda_graphs_the_micro_batches_add_up_outside_the_graph():
    has_own_memory, passes = [], Trainer._passes

    def watch(trainer, *arguments):
        weights = [weight for weight in trainer.backbone.parameters() if weight.requires_grad]
        has_own_memory.append(all(weight.grad is not None for weight in weights))
        return passes(trainer, *arguments)

    with mock.patch.object(Trainer, "_passes", watch):
        graphed = trainer_for("train.cuda_graphs=true", "train.accumulate=2", steps=2)
    assert has_own_memory == [True] * 4
    plain = trainer_for("train.accumulate=2", steps=2)
    torch.testing.assert_close(graphed.backbone.state_dict(), plain.backbone.state_dict())


def test_a_cpu_compiles_only_long_runs_of_networks_with_prelu():
    repays = partial(compiling.repays_on_a_cpu, activation_bytes=5e8)
    assert repays(nn.Sequential(nn.PReLU()), steps=2000)
    assert not repays(nn.Sequential(nn.PReLU()), steps=100)
    assert not repays(nn.Sequential(nn.ReLU()), steps=2000)


def test_narrow_shortcuts_give_the_same_results_without_a_stride():
    torch.manual_seed(0)
    shortcut, images = nn.Conv2d(8, 16, 1, 2), torch.randn(2, 8, 7, 7)
    expected = shortcut(images)
    spare_narrow_shortcuts(shortcut)
    assert shortcut.stride == (1, 1)
    torch.testing.assert_close(shortcut(images), expected)
