import numpy as np
import pytest
import torch
from PIL import Image

from recognition.errors import InputError
from recognition.evaluation.protocols import identification
from recognition.evaluation.protocols.identification import open_identification
from recognition.evaluation.report.comparison import compare
from recognition.inference import embedder as embedding
from recognition.inference.embedder import Embedder
from recognition.models import load_model
from tests.drawn_faces import naive_features, unit, write_model, write_people

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("identification")
    write_model(folder / "model")
    write_people(folder / "images", range(40), range(5), noise=1.5)
    # An identity's gallery images lie far apart in the list.
    lists = {"gallery": (range(30), range(3)), "probes": (range(5, 40), (3, 4))}
    for name, (people, shots) in lists.items():
        lines = [f"images/p{n:03}/{shot}.png person{n}\n" for shot in shots for n in people]
        (folder / f"{name}.txt").write_text("".join(lines))
    return folder


def identify(folder, probes="probes.txt", model=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedding, "_IMAGES_PER_ROUND", 24)
        patch.setattr(identification, "_PROBES_AT_ONCE", 16)
        benchmark = open_identification(str(folder / "gallery.txt"), str(folder / probes))
        return benchmark.run(Embedder(model or load_model(folder / "model"), CPU, 8), "")


def read_list(folder, name):
    paths, labels = np.loadtxt(folder / name, dtype=str).T
    return unit(naive_features(folder / "model", [Image.open(folder / p) for p in paths])), labels


def test_figures_agree_with_a_full_score_matrix_on_any_number_of_ranks(ranks, folder):
    (gallery, owners), (probes, labels) = (
        read_list(folder, f"{n}.txt") for n in ("gallery", "probes")
    )
    places, mated_scores, strangers = [], [], []
    for probe, label in zip(probes, labels, strict=True):
        scores = {owner: (gallery[owners == owner] @ probe).max() for owner in set(owners)}
        if label in scores:
            places.append(sorted(scores, key=scores.get, reverse=True).index(label) + 1)
            mated_scores.append(scores[label])
        else:
            strangers.append(max(scores.values()))
    places = np.array(places)
    threshold = sorted(strangers)[-3]  # 2 of the 20 strangers may pass.
    expected = {
        **{f"rank_{k}": np.mean(places <= k) for k in (1, 5, 10, 20)},
        "tpir_at_fpir_1e-1": np.mean((places == 1) & (np.array(mated_scores) > threshold)),
        "tpir_at_fpir_1e-2": None,
        "tpir_at_fpir_1e-3": None,
    }
    assert 0 < expected["tpir_at_fpir_1e-1"] < expected["rank_1"] < expected["rank_5"] < 1
    for outcome in (identify(folder), *ranks(2, identify, folder)):
        assert outcome.figures == expected
    for key, (low, high) in compare({"model": outcome})["intervals"].items():
        assert low <= expected[key] <= high


def test_a_closed_set_has_no_open_set_figure_and_shared_images_are_noticed(folder):
    assert "inflates" not in identify(folder).protocol
    result = compare({"model": identify(folder, probes="gallery.txt")})
    assert (result["rank_1"], result["tpir_at_fpir_1e-1"]) == (1, None)
    assert "90 probe(s) have the embedding of a gallery image" in result["protocol"]


def test_a_model_that_gives_one_embedding_identifies_nobody(folder):
    model = load_model(folder / "model")
    model.forward = lambda images: torch.eye(48)[[0] * len(images)]
    assert identify(folder, model=model).figures["rank_20"] == 0


def test_a_label_spelt_otherwise_among_the_probes_is_noticed(folder, caplog):
    text = (folder / "probes.txt").read_text()
    (folder / "capital.txt").write_text(text.replace("person7", "Person7"))
    assert identify(folder, probes="capital.txt").details["mated_probes"] == 48
    assert "'person7' and 'Person7'" in caplog.text


def test_labels_that_never_match_are_refused(folder):
    with pytest.raises(InputError, match=r"'p000'.*'person0'.*same labels"):
        identify(folder, probes="images")
