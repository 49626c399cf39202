from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.nn import functional
from torch.testing import assert_close

import recognition as r
from recognition.distributed import rank
from tests.head import dense

REFERENCE = Path(__file__).parents[1] / "fixtures" / "reference"


def cases(prefix, count):
    paths = sorted(REFERENCE.glob(f"{prefix}_*.npz"))
    assert len(paths) == count
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def sharded_results(cosines, labels, shards, reduce, **options):
    own = cosines.split(shards, dim=1)[rank()].clone().requires_grad_()
    loss, softmax = r.margin_cross_entropy(
        own, labels, return_softmax=True, reduction="none", **options
    )
    assert loss.dtype == softmax.dtype == cosines.dtype
    r.margin_cross_entropy(own, labels, reduction=reduce, **options).backward()
    return loss.detach(), softmax, own.grad


def joined(results):
    losses, softmaxes, gradients = zip(*results, strict=True)
    assert all(torch.equal(loss, losses[0]) for loss in losses)
    return losses[0].double(), torch.cat(softmaxes, 1).double(), torch.cat(gradients, 1).double()


@cases("margin", 12)
@pytest.mark.parametrize(
    ("dtype", "label_dtype", "tolerance"),
    [(torch.float64, torch.int64, 1e-9), (torch.float32, torch.int32, 1e-4)],
)
def test_margin_cross_entropy_matches_paddle(ranks, path, dtype, label_dtype, tolerance):
    case = {key: torch.from_numpy(value) for key, value in np.load(path).items()}
    options = {key: float(case[key]) for key in ("m1", "m2", "m3", "scale")}
    shards = case["shards"].tolist()
    arguments = case["cosines"].to(dtype), case["labels"].to(label_dtype), shards, "sum"
    found = joined(ranks(len(shards), sharded_results, *arguments, **options))
    for value, key in zip(found, ("loss", "softmax", "grad"), strict=True):
        assert_close(value, case[key], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shards", [[4, 8], [2, 2], [4, 2], [3, 9]])
@pytest.mark.parametrize("margins", [(1, 0.5, 0), (1, 0, 0.35), (1.35, 0, 0)])
def test_fp32_agrees_with_the_dense_formula_in_fp64(ranks, shards, margins):
    for seed in range(10):
        generator = torch.Generator().manual_seed(seed)
        cosines = torch.rand(4, sum(shards), generator=generator) * 2 - 1
        labels = torch.randint(sum(shards), (4,), generator=generator)
        exact = cosines.double().requires_grad_()
        losses, logits = dense.dense_loss(exact, labels, dense.combined(*margins))
        losses.mean().backward()
        options = dict(zip(("m1", "m2", "m3"), margins, strict=True))
        loss, softmax, gradient = joined(
            ranks(2, sharded_results, cosines, labels, shards, "mean", **options)
        )
        assert_close(loss, losses, rtol=1e-5, atol=1e-7)
        assert_close(softmax, logits.softmax(1), rtol=1e-5, atol=1e-6)
        assert_close(gradient, exact.grad, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_gradcheck(reduction):
    cosines = torch.rand(4, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels = torch.tensor([0, 5, 2, 2])
    assert torch.autograd.gradcheck(
        lambda c: r.margin_cross_entropy(c, labels, m1=1.1, m2=0.3, m3=0.2, reduction=reduction),
        (1.8 * cosines - 0.9).requires_grad_(),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_extreme_cosines_stay_finite_and_uncapped(dtype):
    cosines = torch.tensor([[-1, 1, 1], [1, -1, -1], [1, 1, -1]], dtype=dtype, requires_grad=True)
    labels = torch.zeros(3, dtype=torch.int64)
    losses = r.margin_cross_entropy(cosines, labels, scale=256, reduction="none")
    losses.sum().backward()
    assert cosines.grad.isfinite().all()
    assert losses.tolist() == pytest.approx([256 * 1.8776 + 0.693, 0, 256 * 0.1224], abs=0.1)


def test_one_class_has_no_loss():
    cosines = torch.tensor([[0.3]], requires_grad=True)
    loss, softmax = r.margin_cross_entropy(cosines, torch.tensor([0]), return_softmax=True)
    loss.backward()
    assert (loss.item(), softmax.item(), cosines.grad.item()) == (0, 1, 0)


def test_the_fallback_keeps_the_logit_falling_past_pi():
    cosines = torch.linspace(-0.999, 0.999, 500, dtype=torch.float64)
    assert_close(r.ArcFace(fallback=True)(cosines), dense.arcface_with_fallback(cosines))
    assert (r.ArcFace(fallback=True)(cosines).diff() > 0).all()
    assert not (r.ArcFace()(cosines).diff() > 0).all()


@cases("sample", 5)
def test_class_center_sample_matches_paddle(path):
    case = np.load(path)
    remapped, sampled = r.class_center_sample(
        torch.from_numpy(case["labels"]), int(case["num_classes"]), int(case["num_samples"])
    )
    assert remapped.tolist() == case["remapped"].tolist()
    positives = len(np.unique(case["labels"]))
    assert sampled[:positives].tolist() == case["sampled"][:positives].tolist()
    assert sorted(sampled.tolist()) == sorted(case["sampled"].tolist())


def sample_on_rank(labels, counts, wanted):
    return r.class_center_sample(labels, counts[rank()], wanted[rank()])


def test_class_center_sample_on_uneven_shards(ranks):
    counts, wanted = [10, 3, 40], [2, 3, 7]
    labels = torch.tensor([9, 0, 4, 52, 9, 13, 30], dtype=torch.int32)
    results = ranks(3, sample_on_rank, labels, counts, wanted)
    sampled = [classes.tolist() for _, classes in results]
    assert sampled[0] == [0, 4, 9]
    assert sorted(sampled[1]) == [0, 1, 2]
    assert (sampled[2][:3], len(set(sampled[2]))) == ([0, 17, 39], 7)
    everyone = torch.cat(
        [own + start for (_, own), start in zip(results, (0, 10, 13), strict=True)]
    )
    for remapped, _ in results:
        assert remapped.dtype == torch.int32
        assert torch.equal(everyone[remapped], labels)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data())
def test_a_sample_is_the_positives_then_distinct_negatives(data):
    classes = data.draw(st.integers(1, 300))
    wanted = data.draw(st.integers(0, classes))
    labels = data.draw(st.lists(st.integers(0, classes - 1), max_size=30))
    remapped, sampled = r.class_center_sample(torch.tensor(labels).long(), classes, wanted)
    positives = sorted(set(labels))
    assert sampled[: len(positives)].tolist() == positives
    assert len(sampled) == len(set(sampled.tolist())) == max(wanted, len(positives))
    assert set(sampled.tolist()) <= set(range(classes))
    assert sampled[remapped].tolist() == labels


@pytest.mark.parametrize("wanted", [8, 40])
def test_negatives_are_uniform(wanted):
    generator, labels = torch.Generator().manual_seed(0), torch.tensor([0, 17, 17, 49])
    draws = torch.stack(
        [r.class_center_sample(labels, 50, wanted, generator=generator)[1] for _ in range(2000)]
    )
    is_negative = ~torch.isin(torch.arange(50), labels)
    # One column at a time is a multinomial, so the p-value is exact.
    for column in (3, wanted // 2, wanted - 1):
        assert chisquare(draws[:, column].bincount(minlength=50)[is_negative]).pvalue > 0.001
    assert chisquare(draws[:, 3:].flatten().bincount(minlength=50)[is_negative]).pvalue > 0.001


@cases("shard_index", 5)
def test_shard_index_matches_paddle(path):
    case = np.load(path)
    labels, shards = torch.from_numpy(case["labels"]), int(case["num_shards"])
    found = [r.shard_index(labels, int(case["num_classes"]), shards, s) for s in range(shards)]
    assert torch.stack(found).tolist() == case["expected"].tolist()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("samples", "classes"), [(128, 1024), (1024, 128), (5, 4)])
@pytest.mark.parametrize("axis", [-1, 0])
def test_sharded_one_hot_equals_one_process(ranks, size, samples, classes, axis):
    labels = torch.randint(classes, (samples,), generator=torch.Generator().manual_seed(0))
    options = {"on_value": 5.0, "off_value": -1.0, "axis": axis}
    expected = (functional.one_hot(labels, classes) * 6.0 - 1).movedim(-1, axis)
    assert torch.equal(r.sharded_one_hot(labels, classes, **options), expected)
    parts = ranks(size, r.sharded_one_hot, labels, classes, **options)
    assert parts[0].shape[axis] == -(-classes // size)
    assert torch.equal(torch.cat(parts, axis), expected)


BAD_CALLS = {
    "holds 4": lambda bad: r.margin_cross_entropy(torch.zeros(1, 2), torch.tensor([4])),
    "holds -1": lambda bad: r.class_center_sample(torch.tensor([-1]), 2, 1),
    "holds 7": lambda bad: r.sharded_one_hot(torch.tensor([7]), 7),
    "rank 1: cosines has shape": lambda bad: r.margin_cross_entropy(
        torch.zeros(1 + bad, 2), torch.tensor([0])
    ),
    "different labels": lambda bad: r.margin_cross_entropy(torch.zeros(1, 2), torch.tensor([bad])),
    "fewer ranks": lambda bad: r.margin_cross_entropy(torch.zeros(1, 1 - bad), torch.tensor([0])),
    "cannot be split": lambda bad: r.sharded_one_hot(torch.tensor([0]), 1),
    "rank 1: num_samples": lambda bad: r.class_center_sample(torch.tensor([0]), 2, 2 + bad),
    "rank 1: labels has dtype": lambda bad: r.class_center_sample(
        torch.tensor([0.0] if bad else [0]), 2, 1
    ),
    "1 classes cannot": lambda bad: r.PartialFC(4, 1),
    "holds 9": lambda bad: r.PartialFC(4, 9)(torch.ones(1, 4), torch.tensor([9 * bad])),
    "rank 1: embeddings has shape": lambda bad: r.PartialFC(4, 9)(
        torch.ones(1, 4 + bad), torch.tensor([0])
    ),
    "rank 1: batch_sizes": lambda bad: r.PartialFC(4, 9)(
        torch.ones(1, 4), torch.tensor([0]), batch_sizes=[1, 2]
    ),
}


def expect_refusal(words):
    with pytest.raises(r.InputError, match=words):
        BAD_CALLS[words](rank())


@pytest.mark.parametrize("words", BAD_CALLS)
def test_bad_input_raises_on_every_rank(ranks, words):
    ranks(2, expect_refusal, words)
