import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from recognition import InputError, Lamb

CASES = sorted((Path(__file__).parents[1] / "fixtures" / "reference").glob("lamb_*.npz"))


def run(optimizer, gradients_by_step):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for gradients in gradients_by_step:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.to(parameter.dtype)
        optimizer.step()


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("always_adapt", [True, False])
def test_matches_paddle(path, always_adapt):
    assert len(CASES) == 9
    case = np.load(path)
    parameter = torch.tensor(case["param0"], requires_grad=True)
    lr, beta1, beta2, eps, decay = (
        float(case[key]) for key in ("lr", "beta1", "beta2", "eps", "weight_decay")
    )
    optimizer = Lamb([parameter], lr, (beta1, beta2), eps, decay, always_adapt=always_adapt)
    expected = case["params" if always_adapt or decay else "params_without_trust_ratio"]
    for gradient, wanted in zip(case["grads"], expected, strict=True):
        run(optimizer, [[torch.from_numpy(gradient)]])
        np.testing.assert_allclose(parameter.detach(), wanted, rtol=1e-5, atol=1e-6)


def test_groups_and_the_predicate_equal_separate_optimizers():
    shapes = [(3, 4), (4,), (2, 2)]
    together = [random(*shape).requires_grad_() for shape in shapes]
    apart = copy.deepcopy(together)
    gradients = [[random(*shape, seed=step) for shape in shapes] for step in range(1, 5)]
    own = {"betas": (0.5, 0.9), "weight_decay": 0.3}
    groups = [{"params": together[:2]}, {"params": together[2:], **own}]
    run(Lamb(groups, 0.1, weight_decay=0.1, exclude_from_decay=lambda p: p.dim() == 1), gradients)
    for index, options in enumerate([{"weight_decay": 0.1}, {"weight_decay": 0}, own]):
        run(Lamb([apart[index]], 0.1, **options), [[step[index]] for step in gradients])
    assert_close(together, apart)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_parameters_follow_their_master_weights_through_a_restart(dtype, tmp_path):
    half = (0.3 * random(20, 10)).to(dtype).requires_grad_()
    full = half.detach().float().requires_grad_()
    optimizer, reference = Lamb([half], 1e-3), Lamb([full], 1e-3)
    for step in range(1, 41):
        gradient = random(20, 10, seed=step).to(dtype)
        run(optimizer, [[gradient]])
        run(reference, [[gradient]])
        master = optimizer.state[half]["master"]
        assert torch.equal(half, master.to(dtype))
        assert torch.equal(master, full)
        if step == 20:
            torch.save(optimizer.state_dict(), tmp_path / "state.pt")
            optimizer = Lamb([half], 0.5)
            optimizer.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert (half - full).abs().max() < (1e-3 if dtype == torch.float16 else 8e-3)


def test_a_parameter_without_gradient_is_left_alone():
    used, unused = random(3).requires_grad_(), random(3).requires_grad_()
    optimizer = Lamb([used, unused], 0.1)
    assert optimizer.step(lambda: used.sum().backward() or 7) == 7
    assert torch.equal(unused, random(3))
    assert not torch.equal(used, random(3))


@pytest.mark.parametrize("options", [{"lr": -1}, {"betas": (0.9, 1)}, {"weight_decay": -1}])
def test_impossible_settings_are_refused_in_any_group(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Lamb([{"params": [random(2)], **options}], 0.1)
