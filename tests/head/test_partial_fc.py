import copy

import pytest
import torch
from torch.testing import assert_close

import recognition as r
from recognition.benchmark.head.launches import Counter
from recognition.distributed import all_reduce, gather_rows, rank
from recognition.head.kernels import Kernels
from tests.head import dense


def batch(samples=6, width=8, classes=20, seed=0):
    generator = torch.Generator().manual_seed(seed)
    embeddings = torch.randn(samples, width, generator=generator).requires_grad_()
    return embeddings, torch.randint(classes, (samples,), generator=generator)


def train(head, optimizer, steps):
    for step in steps:
        head(*batch(seed=step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def initial_centers(**options):
    head = r.PartialFC(16, 2500, seed=5, **options)
    assert len(head.centers) == head.shard.stop - head.shard.start
    return head.centers


@pytest.mark.parametrize(("init", "deviation"), [("normal", 0.01), ("xavier", (2 / 2516) ** 0.5)])
def test_initial_centres_do_not_depend_on_the_ranks(ranks, init, deviation):
    whole, parts = initial_centers(init=init), ranks(3, initial_centers, init=init)
    assert [len(part) for part in parts] == [834, 833, 833]
    assert torch.equal(torch.cat(parts), whole)
    assert whole.std().item() == pytest.approx(deviation, rel=0.02)
    assert len(whole.unique(dim=0)) == 2500


def test_backward_without_a_centre_optimizer_raises():
    head = r.PartialFC(8, 20)
    with pytest.raises(RuntimeError, match="no centre optimizer"):
        head(*batch()).backward()
    r.CenterSGD(head, lr=0.1)
    with pytest.raises(RuntimeError, match="no centre optimizer"):
        copy.deepcopy(head)(*batch()).backward()


def test_eval_mode_uses_all_classes_and_changes_nothing():
    head = r.PartialFC(8, 20, sample_rate=0.1, margin=r.AdaFace()).eval()
    before = copy.deepcopy(head.state_dict())
    embeddings, labels = batch()
    loss, outputs = head(embeddings, labels, return_outputs=True)
    loss.backward()
    assert outputs.classes.tolist() == list(range(20))
    assert embeddings.grad.abs().sum() > 0
    assert_close(head.state_dict(), before, rtol=0, atol=0)


def test_zero_and_ignored_embeddings_get_no_gradient():
    head = r.PartialFC(8, 20)
    optimizer = r.CenterSGD(head, lr=0.1)
    embeddings, labels = batch()
    embeddings.data[0], embeddings.data[1], labels[1] = 0, torch.nan, -1
    loss = head(embeddings, labels)
    reference = dense.DenseHead(head.centers, "sgd", 0.1, 5e-4)
    assert_close(loss, reference.loss(embeddings.double(), labels, torch.arange(20)).float())
    loss.backward()
    optimizer.step()
    assert not embeddings.grad[:2].any()
    assert embeddings.grad.isfinite().all()
    assert head.centers.isfinite().all()


@pytest.mark.parametrize("samples", [0, 3])
@pytest.mark.parametrize("margin", [r.ArcFace, r.AdaFace, r.CurricularFace])
def test_a_batch_with_nothing_to_count_has_zero_loss(samples, margin):
    head = r.PartialFC(8, 20, sample_rate=0.5, margin=margin())
    optimizer, before = r.CenterSGD(head, lr=0.1, weight_decay=0), head.centers.clone()
    loss = head(batch(samples)[0], torch.full((samples,), -1))
    loss.backward()
    optimizer.step()
    assert loss == 0
    assert torch.equal(head.centers, before)
    assert_close(head.margin.state_dict(), margin().state_dict())


def outputs_with_all_targets_on_rank_zero():
    head = r.PartialFC(8, 20, sample_rate=0.5)
    embeddings, _ = batch(2, seed=rank())
    labels = torch.tensor([[3, -1], [0, 9]])[rank()]
    loss, outputs = head(embeddings, labels, return_outputs=True)
    assert_close(all_reduce(outputs.probabilities.sum(1)), torch.tensor([1.0, 0, 1, 1]))
    if rank() == 1:
        assert outputs.labels.tolist() == [-1] * 4
        assert len(outputs.classes) == 5
    else:
        assert outputs.classes[outputs.labels[[0, 2, 3]]].tolist() == [3, 0, 9]
        logits = torch.cat(gather_rows(outputs.logits.T.contiguous())).T[[0, 2, 3]]
        assert_close(torch.nn.functional.cross_entropy(logits, outputs.labels[[0, 2, 3]]), loss)
        return
    gather_rows(outputs.logits.T.contiguous())


def test_shard_outputs(ranks):
    ranks(2, outputs_with_all_targets_on_rank_zero)


def test_statistics():
    head = r.PartialFC(8, 20)
    labels = torch.tensor([1, 2, 3, 4, -1])
    units = torch.nn.functional.normalize(head.centers)
    head(3 * units[[1, 2, 3, 9, 0]], labels)
    expected = {
        "accuracy": 0.75,
        "target_cosine": (3 + float(units[9] @ units[4])) / 4,
        "embedding_norm": 3,
    }
    assert {k: v.item() for k, v in head.statistics.items()} == pytest.approx(expected, abs=1e-6)


def count_collectives(optimizer_class, sizes):
    head = r.PartialFC(8, 20, sample_rate=0.5)
    optimizer = optimizer_class(head, lr=0.1)
    for _ in range(2):
        with Counter() as counter:
            head(*batch(sizes[rank()])).backward()
            optimizer.step()
    return counter.collectives


@pytest.mark.parametrize("sizes", [(4, 4), (5, 2)])
def test_a_step_takes_three_collectives_and_lamb_a_fourth(ranks, sizes):
    assert ranks(2, count_collectives, r.CenterSGD, sizes) == [3, 3]
    assert ranks(2, count_collectives, r.CenterLamb, sizes) == [4, 4]


def gather_large_labels():
    from recognition.head.exchange import Exchange

    labels = torch.tensor([2**24 + 1 + 2 * rank()])
    rows = torch.ones(1, 2)
    batch = Exchange(2**25, -1, None).gather(rows, labels, rows, None, Kernels(rows.device))
    return batch.labels.tolist()


def test_labels_past_fp32_precision_travel_exactly(ranks):
    assert ranks(2, gather_large_labels) == [[2**24 + 1, 2**24 + 3]] * 2


def wrap_in_ddp():
    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = torch.nn.Linear(8, 8), r.PartialFC(8, 20)

        def forward(self, inputs, labels):
            return self.head(self.backbone(inputs), labels)

    with pytest.raises(r.InputError, match="Wrap only the backbone"):
        torch.nn.parallel.DistributedDataParallel(Both())(*batch())


def test_a_head_inside_ddp_is_refused(ranks):
    ranks(2, wrap_in_ddp)


def test_grad_scaler_skips_an_overflow_and_schedulers_work():
    head = r.PartialFC(8, 20)
    optimizer, scaler = r.CenterSGD(head, lr=0.1), torch.amp.GradScaler("cpu")
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))
    changed = []
    for factor in (torch.inf, 1, 1):
        before, (embeddings, labels) = head.centers.clone(), batch()
        scaler.scale(head(embeddings * factor, labels)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        changed.append(not torch.equal(head.centers, before))
        if changed[-1]:
            scheduler.step()
    assert changed == [False, True, False]
    assert scaler.get_scale() == 32768
    assert head.centers.isfinite().all()


def test_autocast_leaves_the_head_in_fp32():
    head, (embeddings, labels) = r.PartialFC(8, 20), batch()
    with torch.autocast("cpu", torch.bfloat16):
        loss = head(embeddings.bfloat16(), labels)
    assert torch.equal(loss, head(embeddings.bfloat16().float(), labels))


@pytest.mark.parametrize("optimizer_class", [r.CenterSGD, r.CenterAdamW, r.CenterLamb])
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_state_dicts_continue_exactly(optimizer_class, state_dtype, tmp_path):
    def build():
        head = r.PartialFC(8, 20, sample_rate=0.5, margin=r.AdaFace())
        return head, optimizer_class(head, lr=0.01, state_dtype=state_dtype)

    first, second = build(), build()
    train(*first, range(3))
    torch.save([part.state_dict() for part in first], tmp_path / "state.pt")
    for part, state in zip(second, torch.load(tmp_path / "state.pt"), strict=True):
        part.load_state_dict(state)
    for pair in (first, second):
        train(*pair, range(3, 6))
    assert torch.equal(first[0].centers, second[0].centers)
    assert_close(first[1].row_state, second[1].row_state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (r.CenterSGD, lambda p: torch.optim.SGD(p, 1e-3, momentum=0.9, weight_decay=5e-4)),
        (r.CenterAdamW, lambda p: torch.optim.AdamW(p, 1e-3)),
        (r.CenterLamb, lambda p: r.Lamb(p, 1e-3)),
    ],
)
def test_without_sampling_it_is_the_stock_optimizer(ours, stock):
    head = r.PartialFC(8, 20).double()
    reference = dense.DenseHead(head.centers, "sgd", 0, 0)
    optimizer = stock([reference.centers])
    train(head, ours(head, lr=1e-3), range(4))
    for step in range(4):
        embeddings, labels = batch(seed=step)
        reference.loss(embeddings.double(), labels, torch.arange(20)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(head.centers, reference.centers, rtol=1e-7, atol=1e-10)


def test_kept_logits_stay_within_the_budget_and_are_reused():
    head = r.PartialFC(8, 20, tile_size=4, logit_budget_mb=(20 + 9) * 6 * 4 / 2**20)
    optimizer, addresses = r.CenterSGD(head, lr=0.1), []
    for _ in range(2):
        for _ in range(3):
            head(*batch()).backward()
        kept = [recorded.walk.kept for recorded in head.pending.passes]
        assert [None if rows is None else len(rows) for rows in kept] == [20, 8, None]
        addresses.append((kept[0].data_ptr(), kept))
        optimizer.step()
    assert addresses[0][0] == addresses[1][0]


def test_a_peaked_softmax_over_many_tiles_matches_fp64():
    head = r.PartialFC(64, 5000, scale=256)
    optimizer = r.CenterSGD(head, lr=1.0, weight_decay=0)
    reference = head.centers.double().requires_grad_()
    labels = torch.arange(0, 5000, 250)
    embeddings = head.centers[labels] + 0.7 * head.centers[labels.flip(0) + 1]
    head(embeddings, labels).backward()
    optimizer.step()
    normalize = torch.nn.functional.normalize
    cosines = normalize(embeddings.double()) @ normalize(reference).T
    dense.dense_loss(cosines, labels, dense.shifting(dense.combined()), 256)[0].mean().backward()
    gradient = optimizer.row_state["momentum_buffer"].double()
    assert_close(gradient, reference.grad, rtol=1e-3, atol=1e-5 * reference.grad.abs().max().item())


@pytest.mark.parametrize(
    "options",
    [{"sample_rate": 0}, {"scale": float("nan")}, {"init": "zeros"}, {"margin": 0.5}],
    ids=str,
)
def test_an_impossible_argument_is_named(options):
    with pytest.raises(r.InputError, match=next(iter(options))):
        r.PartialFC(8, 20, **options)
