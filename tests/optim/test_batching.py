"""The backbone's optimizers in few launches, and skipping a step on the device."""

import copy
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recognition.backbones import build_backbone
from recognition.benchmark.head.launches import Counter
from recognition.jobs.composition import compose_config
from recognition.training.build import build_optimizer


class WithoutFusedSgd(TorchDispatchMode):
    """The meta device lacks that operator."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return None if "fused_sgd" in func.name() else func(*args, **kwargs or {})


def optimizer_for(network, name):
    return build_optimizer(compose_config([f"optimizer={name}"]).optimizer, network)


@pytest.mark.parametrize("name", ["lamb", "muon"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_step_on_iresnet50_takes_at_most_150_launches(name, layout, monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.sgd"], "_device_dtype_check_for_fused", id)
    with torch.device("meta"):
        network = build_backbone("iresnet50").to(memory_format=layout)
    optimizer = optimizer_for(network, name)
    optimizer.found_inf = torch.zeros((), device="meta")
    for parameter in network.parameters():
        parameter.grad = torch.empty_like(parameter)
    for _ in range(2):
        with WithoutFusedSgd(), Counter() as counter:
            optimizer.step()
    assert 10 < len(counter.launches) <= 150
    assert not counter.waits


def take_step(network, optimizer, seed, skip=0.0):
    for number, parameter in enumerate(network.parameters()):
        generator = torch.Generator().manual_seed(100 * seed + number)
        parameter.grad = torch.empty_like(parameter).normal_(generator=generator) / (1 - skip)
    optimizer.found_inf = torch.tensor(skip)
    optimizer.step()


@pytest.mark.parametrize("name", ["sgd", "adamw", "lamb", "muon"])
def test_skipped_steps_leave_no_trace_even_at_the_start(name):
    networks = [
        build_backbone("small", width=4, image_size=16).to(memory_format=torch.channels_last)
    ]
    networks.append(copy.deepcopy(networks[0]))
    plain, interrupted = (optimizer_for(network, name) for network in networks)
    for seed in range(3):
        take_step(networks[0], plain, seed)
        take_step(networks[1], interrupted, seed, skip=1.0)
        take_step(networks[1], interrupted, seed)
    torch.testing.assert_close(*(own.state_dict() for own in networks), rtol=0, atol=0)


def test_muon_gives_each_of_many_filters_the_step_that_it_gets_alone():
    shapes = [(3, 8, 3), (8, 8, 1), (8, 8, 3), (8, 20, 1), (8, 8, 3), (20, 8, 1), (1, 12, 3)]
    together = torch.nn.ModuleList(torch.nn.Conv2d(*shape, bias=False) for shape in shapes)
    apart = copy.deepcopy(together)
    for own, other in zip(together.parameters(), apart.parameters(), strict=True):
        own.grad = torch.randn_like(own)
        other.grad = own.grad.clone()
    for network in (together, *apart):
        optimizer_for(network, "muon").step()
    torch.testing.assert_close(together.state_dict(), apart.state_dict())
