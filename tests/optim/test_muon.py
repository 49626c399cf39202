import pytest
import torch

from recognition.jobs.composition import compose_config
from recognition.optim import Muon
from recognition.training import build as parts

SHAPES = [(16, 3, 3, 3), (32, 8, 1, 1), (24, 1, 3, 3), (1, 4, 3, 3)]


def muon(others, filters, **options):
    groups = [{"params": filters, "lr": 0.05, "weight_decay": 0.2}]
    return Muon([{"params": others}], groups, 0.1, 0.9, 0.01, **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_filters_follow_pytorchs_muon_and_the_rest_its_sgd(shape, layout):
    torch.manual_seed(0)
    start, vector = torch.randn(shape), torch.randn(5)
    weight = start.clone(memory_format=layout).requires_grad_()
    flat = start.flatten(1).clone().requires_grad_()
    bias, expected_bias = vector.clone().requires_grad_(), vector.clone().requires_grad_()
    optimizers = [
        muon([bias], [weight]),
        torch.optim.Muon([flat], lr=0.05, weight_decay=0.2, momentum=0.9),
        torch.optim.SGD([expected_bias], 0.1, 0.9, weight_decay=0.01),
    ]
    for _ in range(6):
        flat.grad, bias.grad = torch.randn_like(flat), torch.randn(5)
        weight.grad = torch.empty_like(weight).copy_(flat.grad.view(shape))
        expected_bias.grad = bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(bias, expected_bias)
    # The reference rounds to bf16.
    assert (weight.flatten(1) - flat).norm() < 0.03 * (flat - start.flatten(1)).norm()


@pytest.mark.parametrize("seed", range(8))
def test_a_step_has_the_gradients_singular_vectors_whatever_its_size(seed):
    torch.manual_seed(seed)
    weight = torch.zeros(int(torch.randint(1, 20, ())), 4, 3, 3, requires_grad=True)
    gradient = torch.randn_like(weight) * 10.0 ** (seed - 4)
    weight.grad = gradient.clone()
    muon([], [weight]).step()
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    core = left.T @ (weight.detach().flatten(1) / -0.05) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-3, rtol=0)
    assert 0.68 < core.diag().min() <= core.diag().max() < 1.21


def test_a_zero_gradient_only_decays_and_no_gradient_changes_nothing():
    idle, frozen = (torch.ones(4, 2, 3, 3, requires_grad=True) for _ in range(2))
    idle.grad = torch.zeros_like(idle)
    muon([], [idle, frozen]).step()
    torch.testing.assert_close(idle.detach(), torch.full_like(idle, 1 - 0.05 * 0.2))
    assert (frozen == 1).all()


def test_the_config_gives_each_parameter_its_rate_and_decay():
    config = compose_config(["optimizer=muon", "optimizer.lr=0.5", "optimizer.decay_vectors=false"])
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(4, 2, bias=False))
    groups = parts.build_optimizer(config.optimizer, network).param_groups
    found = {p.dim(): (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
    assert found == {1: (0.5, 0), 2: (0.5, 2e-3), 4: (0.2, 0.1)}


@pytest.mark.parametrize("rank", [1, 8, 128])
def test_a_gradient_of_low_rank_gives_a_step_of_bounded_size(rank):
    torch.manual_seed(rank)
    weight = torch.zeros(256, 1000, requires_grad=True)
    weight.grad = torch.randn(256, rank) @ torch.randn(rank, 1000)
    muon([], [weight]).step()
    values = torch.linalg.svdvals(weight.detach() / 0.05)
    assert 0.67 < values[:rank].min() <= values.max() < 1.22
    assert values[rank:].max() < 0.01


def test_relative_steps_scale_with_the_first_weights():
    torch.manual_seed(0)
    start = torch.randn(6, 20)
    small, large = start.clone().requires_grad_(), (10 * start).requires_grad_()
    optimizer = muon([], [small, large], is_relative=True)
    for _ in range(3):
        small.grad = torch.randn(6, 20)
        large.grad = small.grad.clone()
        optimizer.step()
    torch.testing.assert_close(large, 10 * small)
