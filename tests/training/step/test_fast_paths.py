"""What a run chooses on a GPU, as far as a CPU can show it."""

from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch

from recognition.backbones import build_backbone
from recognition.data import SyntheticDataset
from recognition.distributed import rank
from recognition.inference.embedder import Embedder
from recognition.jobs.composition import compose_config
from recognition.training import build, memory
from recognition.training.batches import build_batches
from recognition.training.step.trainer import StopRequest
from tests.training.runs import TINY_NET, assert_identical, refusal, settings

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def trainer_for(*overrides, steps=0):
    config = compose_config([*TINY_NET, "train.batch_size=8", *overrides])
    dataset = SyntheticDataset(16, 4, config.backbone["image_size"])
    trainer = build.build_trainer(config, dataset, CPU)
    with closing(build_batches(config, dataset, CPU).starting_at(0)) as batches:
        for _ in range(steps):
            assert trainer.step(next(batches), StopRequest()).values
    return trainer


def test_only_a_gpu_compiles_by_default_and_batchnorm_keeps_cudnn():
    config = compose_config([])
    with mock.patch("torch.cuda.is_bf16_supported", return_value=True):
        on_cpu, on_gpu = (build.build_step_settings(config, device) for device in (CPU, GPU))
    assert (on_cpu.compile, on_gpu.compile, on_gpu.cuda_graphs) == (False, True, False)
    with torch.device("meta"):
        backbones = map(build_backbone, ("iresnet18", "vit_t"))
        chosen = [build._half_precision_for(backbone, on_gpu.dtype) for backbone in backbones]
    assert chosen == [torch.float16, torch.bfloat16]


def no_compiler(network, mode):
    raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


def wrong_gradient(network, mode):
    return lambda images: (found := network(images)) * 2 - found.detach()


@pytest.mark.parametrize("compiler", [no_compiler, wrong_gradient])
def test_a_compiler_that_fails_or_errs_leaves_no_trace(compiler, caplog):
    with mock.patch.object(torch, "compile", compiler):
        trainer = trainer_for("train.compile=true", steps=2)
    assert "runs uncompiled" in caplog.text
    assert_identical(trainer.backbone.state_dict(), trainer_for(steps=2).backbone.state_dict())


def traced_graphs(*overrides):
    """How many graphs the tracer hands over in three steps under DDP, before DDP splits them."""
    graphs = []
    torch._dynamo.reset()
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    with (
        mock.patch.object(torch, "compile", partial(torch.compile, backend=backend)),
        torch._dynamo.config.patch(optimize_ddp=False),
    ):
        assert trainer_for("train.compile=true", *overrides, steps=3).settings.compile
    return len(graphs)


def test_a_backbone_under_ddp_is_one_graph_that_is_compiled_once(ranks):
    assert ranks(2, traced_graphs) == [1, 1]


def test_activations_are_recomputed_only_where_they_would_not_fit(monkeypatch):
    sizes = ["backbone.blocks=[3]", "train.batch_size=2048"]
    plain = trainer_for(*sizes)
    assert not plain.backbone.activation_checkpointing
    needed = sum(need.size for need in memory.backbone_needs(plain.backbone, plain.settings, 1))
    monkeypatch.setattr(memory, "capacity", lambda device: 0.95 * needed)
    assert trainer_for(*sizes).backbone.activation_checkpointing
    with pytest.raises(ValueError, match="To make it fit"):
        trainer_for(*sizes, "backbone.activation_checkpointing=false")


def start_on_unlike_hosts(overrides):
    dtypes = {"auto": (torch.bfloat16, torch.float16)[rank()]}
    with mock.patch.object(build, "DTYPES", dtypes):
        return refusal(overrides)


def test_hosts_that_resolve_auto_differently_are_refused(ranks, faces, tmp_path):
    for message in ranks(2, start_on_unlike_hosts, settings(faces, tmp_path)):
        assert "train.precision is torch.bfloat16 on rank 0 but torch.float16 on rank 1" in message


def test_evaluation_is_not_rounded_to_tf32():
    backbone, seen = build_backbone("small", image_size=16), []
    convolutions = torch.backends.cudnn.conv
    backbone.register_forward_hook(lambda *_: seen.append(convolutions.fp32_precision))
    Embedder(backbone, CPU, flip=False).embed_here(torch.zeros(1, 3, 16, 16, dtype=torch.uint8))
    assert (seen, convolutions.fp32_precision) == (["ieee"], "tf32")
    assert torch.backends.cudnn.allow_tf32  # It raises if the two ways of setting it disagree.


def test_an_onnx_file_does_not_stay_on_one_thread_beside_a_gpu(tmp_path, monkeypatch):
    from recognition.models import open_model
    from recognition.models.onnx import runtime
    from recognition.models.onnx.trainable import OnnxNetwork

    network = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 16), torch.nn.Flatten())
    torch.onnx.export(network, torch.zeros(1, 3, 16, 16), path := tmp_path / "a.onnx", dynamo=False)
    monkeypatch.setattr(runtime, "available_cores", lambda: 48)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert runtime.open_session(path, GPU).get_session_options().intra_op_num_threads == 6
    monkeypatch.setattr(OnnxNetwork, "to", lambda self, device: self)
    monkeypatch.setattr(torch, "zeros", lambda *shape, device=None: torch.empty(*shape).zero_())
    assert isinstance(open_model(path).network_on(GPU), OnnxNetwork)
    assert not isinstance(open_model(path).network_on(CPU), OnnxNetwork)
