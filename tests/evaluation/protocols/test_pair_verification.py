import numpy as np
import pytest
import torch

from recognition.distributed import rank
from recognition.errors import InputError
from recognition.evaluation import (
    hardest_pairs_picture,
    open_verification_sets,
    verification_metrics,
    verification_plots,
)
from recognition.evaluation.protocols.pair_verification import (
    hardest_pairs,
    pair_outcome,
    score_pairs,
)
from recognition.evaluation.protocols.sets import name_models, name_sets
from recognition.evaluation.report.plots import face
from recognition.inference.embedder import Embedder
from recognition.models import load_model
from tests.drawn_faces import naive_features, unit, write_model, write_people

CPU = torch.device("cpu")


def verify(model, pair_set, device, batch_size=128):
    scores = score_pairs(Embedder(model, device, batch_size), pair_set)
    return verification_metrics(scores, pair_set.same)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    write_model(folder / "model")
    write_people(folder / "people", range(12), range(4), noise=1.0)
    return folder


def open_people(folder):
    return open_verification_sets([str(folder / "people")])["people"]


def verified(folder, batch_size):
    model = load_model(folder / "model")
    metrics = verify(model, open_people(folder), device=CPU, batch_size=batch_size)
    return metrics.scores, metrics.summary()


def test_scores_are_cosines_of_flip_summed_embeddings_at_any_batch_size(folder):
    pair_set = open_people(folder)
    pictures = map(pair_set.images.picture, range(len(pair_set.images)))
    embeddings = unit(naive_features(folder / "model", pictures))
    expected = embeddings[pair_set.pairs].prod(axis=1).sum(axis=1)
    summary = verification_metrics(expected, pair_set.same).summary()
    assert 0.6 < summary["accuracy"] < 1
    for batch_size in (1, 7, 1000):
        scores, found = verified(folder, batch_size)
        np.testing.assert_allclose(scores, expected, atol=1e-5)
        assert found == summary


@pytest.mark.parametrize(("size", "batch_size"), [(2, 7), (3, 1000)])
def test_every_rank_gets_the_scores_of_one_process(ranks, folder, size, batch_size):
    expected, summary = verified(folder, batch_size)
    for scores, found in ranks(size, verified, folder, batch_size):
        np.testing.assert_array_equal(scores, expected)
        assert found == summary


def test_training_state_is_left_as_it_was(folder):
    model = load_model(folder / "model").train()
    model.norm.eval()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    pair_set, state = open_people(folder), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        metrics = verify(model, pair_set, device=CPU)
    assert (model.training, model.dropout.training, model.norm.training) == (True, True, False)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    np.testing.assert_array_equal(metrics.scores, verified(folder, 128)[0])


def test_running_out_of_device_memory_is_explained(folder):
    def exhausted(images):
        raise torch.OutOfMemoryError

    model = load_model(folder / "model")
    model.forward = exhausted
    with pytest.raises(InputError, match="too little memory to embed 8 images"):
        verify(model, open_people(folder), device=CPU, batch_size=8)


def verify_with_nan_on_rank_1(folder):
    model = load_model(folder / "model")
    model.norm.running_var[0] = torch.nan if rank() == 1 else 1
    with pytest.raises(InputError, match=r"non-finite embedding for .*png") as caught:
        verify(model, open_people(folder), device=CPU, batch_size=8)
    return str(caught.value)


def test_a_non_finite_embedding_on_one_rank_is_an_error_on_all(ranks, folder):
    first, second = ranks(2, verify_with_nan_on_rank_1, folder)
    assert first == second


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["p000/0.png p000/1.png 1", "p000/0.png p001/1.png 0"] * 4, "pairs"),
        (["p000/0.png p000/1.png 1"] * 20, "genuine"),
        (["p000/0.png p000/1.png 1", "p000/0.png p001/9.png 0"] * 10, "9.png does not exist"),
    ],
)
def test_an_unusable_set_is_refused_when_it_is_opened(folder, lines, message):
    (folder / "bad.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=f"bad.txt.*{message}"):
        open_verification_sets([str(folder / "bad.txt")])


def test_names_of_sets_and_models(tmp_path):
    (tmp_path / "v1.2").mkdir()
    specs = ["a/lfw.bin", "mine=b/lfw.bin", "demo:test", "runs/lr=1/x.txt", f"{tmp_path}/v1.2/"]
    assert list(name_sets(specs)) == ["lfw", "mine", "demo", "x", "v1.2"]
    with pytest.raises(InputError, match="Two sets are named 'lfw'"):
        name_sets(["a/lfw.bin", "b/lfw.txt"])
    models = name_models(["runs/a/model", "runs/b/model", "r50.onnx", "again=r50.onnx"])
    assert list(models) == ["a/model", "b/model", "r50.onnx", "again"]


def test_groups_are_judged_at_one_threshold():
    scores = [0.9, 0.1, 0.8, 0.2] * 10 + [0.9, 0.1, 0.05, 0.95, 0.9]
    same = [1, 0] * 22 + [1]
    groups = ["easy"] * 40 + ["hard"] * 4 + ["alone"]
    rates = pair_outcome(verification_metrics(scores, same), groups).details["groups"]
    found = {name: (group["far"], group["frr"]) for name, group in rates["tar_at_far_1e-1"].items()}
    # Two false accepts are allowed, so the threshold lies at the third impostor, 0.2.
    assert found == {"alone": (None, 0), "easy": (0, 0), "hard": (0.5, 0.5)}


def test_pictures(folder):
    pair_set = open_people(folder)
    metrics = verify(load_model(folder / "model"), pair_set, device=CPU)
    genuine, impostor = hardest_pairs(metrics.scores, metrics.same, 3)
    np.testing.assert_array_equal(metrics.scores[genuine], metrics.roc.genuine[:3])
    np.testing.assert_array_equal(metrics.scores[impostor], metrics.roc.impostor[:-4:-1])
    hardest = face(pair_set.images, pair_set.pairs[genuine[0], 0])
    assert hardest_pairs_picture(pair_set, metrics).crop((10, 32, 122, 144)) == hardest
    plots = verification_plots(metrics)
    assert list(plots) == ["roc", "scores"]
    assert all(np.ptp(np.array(plot), axis=2).max() > 50 for plot in plots.values())  # coloured


@pytest.mark.gpu
def test_a_gpu_gives_the_scores_of_a_cpu(folder):
    model = load_model(folder / "model").cuda()
    metrics = verify(model, open_people(folder), device=torch.device("cuda", 0))
    np.testing.assert_allclose(metrics.scores, verified(folder, 128)[0], atol=5e-3)
