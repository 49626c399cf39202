"""The head, its optimizers and a DDP backbone on real processes, against the dense reference."""

import itertools
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import recognition as r
from recognition.distributed import derive_seed, gather_rows, rank, world_size
from tests.head import dense

CLASSES, WIDTH, INPUTS, BATCH = 53, 12, 7, 11
SPLITS = {1: [11], 2: [7, 4], 3: [5, 0, 6]}
OPTIMIZERS = {
    "sgd": lambda head: r.CenterSGD(head, lr=1e-4, weight_decay=0.1),
    "adamw": lambda head: r.CenterAdamW(head, lr=1e-3, eps=dense.ADAM_EPS, weight_decay=0.1),
    "lamb": lambda head: r.CenterLamb(head, lr=0.05, eps=dense.ADAM_EPS, weight_decay=0.1),
}


def follow_the_reference(
    optimizer="sgd",
    accumulate=1,
    loss_scale=None,
    dtype=torch.float32,
    reference=dict,
    penalty=None,
    tolerance=None,
    device="cpu",
    sizes=None,
    **options,
):
    """Train both for three steps. `reference()` gives the dense head's margin arguments."""
    tolerance = tolerance or (2e-4 if dtype == torch.float32 else 1e-9)
    options.setdefault("tile_size", 8)
    split = sizes or SPLITS[world_size()]
    generator = torch.Generator().manual_seed(1)
    head = r.PartialFC(WIDTH, CLASSES, seed=3, **options).to(device, dtype)
    centre_optimizer = OPTIMIZERS[optimizer](head)
    weights = 4 * torch.randn(WIDTH, INPUTS, generator=generator, dtype=torch.float64)
    backbone = torch.nn.Linear(INPUTS, WIDTH, bias=False).to(device, dtype)
    backbone.weight.data.copy_(weights)
    network = DistributedDataParallel(backbone) if world_size() > 1 else backbone
    backbone_optimizer = torch.optim.SGD(backbone.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, init_scale=loss_scale or 1, enabled=bool(loss_scale))
    weights.requires_grad_()
    expected = dense.DenseHead(
        torch.cat(gather_rows(head.centers.cpu())),
        optimizer,
        centre_optimizer.defaults["lr"],
        0.1,
        options.get("sub_centers", 1),
    )
    margin = reference()

    def assert_close(found, wanted):
        slack = tolerance * float(wanted.detach().abs().max())
        torch.testing.assert_close(found.double().cpu(), wanted, rtol=tolerance, atol=slack)

    for _ in range(3):
        for _ in range(accumulate):
            inputs = torch.randn(sum(split), INPUTS, generator=generator, dtype=torch.float64)
            labels = torch.randint(CLASSES, (sum(split),), generator=generator)
            labels[2], labels[3] = -1, labels[4]
            own = [whole.split(split)[rank()] for whole in (inputs, labels)]
            loss, outputs = head(
                network(own[0].to(device, dtype)),
                own[1].to(device),
                return_outputs=True,
                batch_sizes=sizes,
            )
            scaler.scale(loss / accumulate).backward()

            embeddings = inputs @ weights.T
            classes = torch.cat(gather_rows(outputs.classes.cpu()))
            wanted = expected.loss(embeddings, labels, classes, **margin)
            if penalty:
                wanted = wanted + penalty(embeddings[labels >= 0].norm(dim=1))
            (wanted / accumulate).backward()
            assert_close(loss, wanted)
            logits = torch.cat(gather_rows(outputs.logits.T.contiguous().cpu())).T
            assert_close(logits[labels >= 0], expected.logits)

        before = expected.centers.detach().clone()
        scaler.step(backbone_optimizer)
        scaler.step(centre_optimizer)
        scaler.update()
        assert_close(backbone.weight.grad, weights.grad)
        backbone_optimizer.zero_grad()
        centre_optimizer.zero_grad()
        weights.data -= 0.01 * weights.grad
        weights.grad = None
        expected.step()
        moved = torch.cat(gather_rows(head.centers.cpu())).double() - before
        assert_close(moved, expected.centers.detach() - before)
        # Continue from the same point, so that each step is judged at the same tolerance.
        expected.centers.data = before + moved


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_loss_gradient_and_centres_match(ranks, size, optimizer):
    for sample_rate, accumulate, loss_scale in itertools.product((1, 0.4), (1, 3), (None, 4096.0)):
        ranks(
            size, follow_the_reference, optimizer, accumulate, loss_scale, sample_rate=sample_rate
        )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float64},
        {"fused": False},
        {"logit_budget_mb": 0},
        {"logit_budget_mb": 1000 / 2**20},
        {"tile_size": 1},
        {"tile_size": None},
        {"sample_rate": 0.05},
        {"product_dtype": torch.float16, "tolerance": 0.1, "loss_scale": 65536.0},
    ],
    ids=str,
)
def test_every_path_matches(optimizer, options):
    for accumulate, sample_rate in itertools.product((1, 2), (1, 0.5)):
        follow_the_reference(optimizer, accumulate, **{"sample_rate": sample_rate} | options)


class DenseElastic:
    def __init__(self, angular):
        self.calls, self.angular = itertools.count(), angular

    def __call__(self, cosines, norms):
        generator = torch.Generator().manual_seed(derive_seed(3, "margin", next(self.calls)))
        noise = torch.randn(BATCH, generator=generator, dtype=torch.float64)
        margins = 0.5 + 0.05 * noise[torch.arange(BATCH) != 2]
        return torch.cos(cosines.acos() + margins) if self.angular else cosines - margins


ARC = dense.shifting(dense.combined())


def warming_up():
    strengths = iter([0, 0.25, 0.5, 0.75, 1, 1])
    return lambda c, norms: c + next(strengths) * (ARC(c, norms) - c)


def filtered(cosines, targets):
    return cosines * (cosines <= 0.4)


# The head's options, and what gives the same in the dense reference.
VARIANTS = {
    "cosface": lambda: ({"margin": r.CosFace()}, dense.combined(1, 0, 0.35)),
    "adaface": lambda: ({"margin": r.AdaFace()}, dense.DenseAdaFace()),
    "sub-centres": lambda: ({"sub_centers": 3}, ARC),
    "filtering": lambda: ({"filter_threshold": 0.4}, ARC, filtered),
    "both": lambda: ({"sub_centers": 2, "filter_threshold": 0.4}, ARC, filtered),
    "warm-up": lambda: ({"margin_warmup": 4}, warming_up()),
}
ON_THE_ANGLE = {
    "arcface": lambda **how: ({"margin": r.ArcFace(0.4, **how)}, dense.combined(1, 0.4, 0)),
    "sphereface": lambda **how: ({"margin": r.SphereFace(**how)}, dense.combined(1.35, 0, 0)),
    "combined": lambda **how: (
        {"margin": r.CombinedMargin(1.1, 0.3, 0.2, **how)},
        dense.combined(1.1, 0.3, 0.2),
    ),
    "elastic arc": lambda **how: ({"margin": r.ElasticFace(**how)}, DenseElastic(True)),
    "elastic cos": lambda **how: (
        {"margin": r.ElasticFace(angular=False, **how)},
        DenseElastic(False),
    ),
    "magface": lambda **how: (
        {"margin": r.MagFace(**how), "penalty": dense.magface_penalty},
        dense.magface,
    ),
    "curricularface": lambda **how: (
        {"margin": r.CurricularFace(**how)},
        dense.arcface_with_fallback,
        dense.DenseCurriculum(),
    ),
}


def by_default(variant):
    options, formula, *negatives = variant()
    return options, dense.shifting(formula), *negatives


for name, variant in ON_THE_ANGLE.items():
    VARIANTS[name] = partial(by_default, variant)
    VARIANTS[f"exact {name}"] = partial(variant, straight_through=False)


def follow_variant(name, **settings):
    options, *formulas = VARIANTS[name]()
    margin = dict(zip(("target_logit", "negatives"), formulas, strict=False))
    follow_the_reference(accumulate=2, reference=lambda: margin, **options, **settings)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_margin_matches_its_formula_on_two_ranks(ranks, name):
    ranks(2, follow_variant, name, dtype=torch.float64, sample_rate=0.5, logit_budget_mb=0)
    ranks(2, follow_variant, name)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("sample_rate", [1, 0.4])
def test_a_gpu_matches(optimizer, sample_rate):
    options = {"device": "cuda", "sample_rate": sample_rate}
    follow_the_reference(optimizer, 2, 4096.0, **options)
    follow_the_reference(
        optimizer, 1, 4096.0, product_dtype=torch.float16, tolerance=0.1, **options
    )
