import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score, roc_curve

from recognition.data import ALIGNMENT_TEMPLATE
from recognition.errors import InputError
from recognition.evaluation.protocols import templates
from recognition.evaluation.protocols.ijb import read_template_pairs
from recognition.evaluation.protocols.sets import open_evaluation_set
from recognition.inference import embedder as embedding
from recognition.inference.embedder import Embedder
from recognition.models import load_model
from tests.cli.commands import succeed
from tests.drawn_faces import SIZE, draw, naive_features, unit, write_model, write_people


@pytest.fixture(scope="module")
def ijb(tmp_path_factory):
    """A set in IJB's layout, and its scores by the protocol's definition."""
    folder, generator = tmp_path_factory.mktemp("ijb"), np.random.default_rng(0)
    (folder / "meta").mkdir()
    (folder / "loose_crop").mkdir()
    person_of = {1000 - 7 * number: number % 8 for number in range(24)}
    rows = [(t, generator.integers(3)) for t in person_of for _ in range(generator.integers(1, 6))]
    rows = generator.permutation(rows).tolist()  # Templates share media ids, and are interleaved.
    weights = generator.uniform(0.1, 1, len(rows)).round(3)
    crops, faces, landmarks = [], [], []
    for number, (template, medium) in enumerate(rows):
        crops.append(draw(person_of[template], number, noise=1.5))
        loose, corner = Image.new("RGB", (60, 50)), generator.integers(2, 15, 2)
        loose.paste(crops[-1], tuple(corner.tolist()))
        loose.save(folder / "loose_crop" / f"{number}.png")
        points = " ".join(map(str, (ALIGNMENT_TEMPLATE * SIZE / 112 + corner + 1e-7).ravel()))
        faces.append(f"{number}.png {template} {medium}\n")
        landmarks.append(f"{number}.png {points} {weights[number]}\n")
    pairs = [(a, b, person_of[a] == person_of[b]) for a, b in itertools.combinations(person_of, 2)]
    pairs = generator.permutation(pairs).tolist()
    (folder / "meta/ijbc_face_tid_mid.txt").write_text("".join(faces))
    (folder / "meta/ijbc_name_5pts_score.txt").write_text("".join(landmarks))
    np.savetxt(folder / "meta/ijbc_template_pair_label.txt", pairs, fmt="%d")

    images = open_evaluation_set(str(folder)).images
    aligned = [images.image(i, SIZE).permute(1, 2, 0).numpy() for i in range(len(rows))]
    # Pillow truncates, so a sample a hair beside a pixel can be one level below it.
    assert np.abs(np.array(aligned, int) - np.array(crops)).max() <= 1
    features = naive_features(write_model(folder / "model"), map(Image.fromarray, aligned))
    media = {template: {} for template in person_of}
    for (template, medium), feature, weight in zip(rows, features, weights, strict=True):
        media[template].setdefault(medium, []).append(weight * feature)
    pooled = {t: unit(sum(np.mean(m, axis=0) for m in media[t].values())) for t in media}
    scores = np.array([pooled[a] @ pooled[b] for a, b, _ in pairs])
    return folder, scores, np.array(pairs)[:, 2] == 1


def run_in_small_parts(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(templates, "_SCORES_PER_BLOCK", 100)
        patch.setattr(embedding, "_IMAGES_PER_ROUND", 16)
        embedder = Embedder(load_model(folder / "model"), torch.device("cpu"), batch_size=5)
        outcome = open_evaluation_set(str(folder)).run(embedder, "")
    return outcome.scores, outcome.figures


def test_the_protocol_agrees_with_its_definition_on_any_number_of_ranks(ranks, ijb):
    folder, expected, same = ijb
    scores, figures = run_in_small_parts(folder)
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    fars, tars, _ = roc_curve(same, expected)
    for far, label in ((0.1, "1e-1"), (0.01, "1e-2")):
        assert figures[f"tar_at_far_{label}"] == pytest.approx(tars[fars <= far].max())
        nearest = tars[::-1][np.abs(fars[::-1] - far).argmin()]
        assert figures[f"tar_at_nearest_far_{label}"] == pytest.approx(nearest)
    assert figures["tar_at_far_1e-3"] is figures["tar_at_nearest_far_1e-6"] is None
    for shared_scores, shared_figures in ranks(2, run_in_small_parts, folder):
        np.testing.assert_array_equal(shared_scores, scores)
        assert shared_figures == figures


@pytest.mark.parametrize("count", [1, 40, 20_000], ids=["one", "sparse", "dense"])
def test_pair_scores_are_dot_products(monkeypatch, count):
    monkeypatch.setattr(templates, "_SCORES_PER_BLOCK", 150)  # More than 255 blocks when dense.
    monkeypatch.setattr(templates, "_GATHER_COST", 10)
    generator = np.random.default_rng(count)
    embeddings = generator.normal(size=(300, 7)).astype(np.float32)
    first, second = generator.integers(3, 300, (2, count))
    pairs = templates.TemplatePairs(first, second, first == second)
    scores = templates.score_template_pairs(torch.from_numpy(embeddings), pairs)
    np.testing.assert_allclose(scores, (embeddings[first] * embeddings[second]).sum(1), atol=1e-5)


@pytest.mark.parametrize(
    "content",
    [
        b"5 9 1\n9 70 0\n",
        b"5 9 1\n# 5 70 0\n9 70 0\n",
        b"\xef\xbb\xbf5\t9\t1\r\n\r\n9\t70\t-1",
        b"IJB-C pairs\nfirst;second;label\n5;9;1\n;;\n9;70;0\n",
        '"5","9","TRUE"\n9.0,70,FALSE\n'.encode("utf-16"),
    ],
)
def test_pair_lists_as_people_save_them(tmp_path, content):
    (tmp_path / "pairs.txt").write_bytes(content)
    pairs = read_template_pairs(tmp_path / "pairs.txt", np.array([5, 9, 70]))
    assert np.array([pairs.first, pairs.second, pairs.same]).tolist() == [[0, 1], [1, 2], [1, 0]]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("template_pair_label", lambda rows: [*rows, "5 1000 0"], "pair 277 names template 5"),
        ("template_pair_label", lambda rows: [*rows, "1000 993"], "line 277: expected two"),
        ("template_pair_label", lambda rows: [*rows, "1000 993 7"], "line 277: expected two"),
        ("template_pair_label", lambda rows: [*rows, f"{2**32 + 1000} 993 0"], "up to"),
        ("template_pair_label", lambda rows: [r for r in rows if r[-1] == "0"], "two people"),
        ("template_pair_label", lambda rows: [*rows, "#N/A 993 0"], "line 277: an id must be"),
        ("template_pair_label", lambda rows: [], "holds no pairs"),
        ("name_5pts_score", lambda rows: rows[::-1], "line 1: rows must be in the order"),
        ("name_5pts_score", lambda rows: rows[:-1], "rows, but face_tid_mid.txt has"),
        ("name_5pts_score", lambda rows: [rows[0] + " 1", *rows[1:]], "then 11 numbers"),
        ("face_tid_mid", lambda rows: [*rows, "x.png 3"], "then 2 numbers"),
    ],
)
def test_faulty_meta_files_are_named(tmp_path, ijb, name, change, message):
    folder = shutil.copytree(ijb[0], tmp_path / "set")
    path = folder / "meta" / f"ijbc_{name}.txt"
    path.write_text("\n".join(change(path.read_text().splitlines())))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        open_evaluation_set(str(folder))


def test_the_command_evaluates_reports_and_audits_against_a_set(tmp_path, ijb):
    folder, scores, same = ijb
    outputs = ["--json", tmp_path / "out.json", "--report", tmp_path / "out.html"]
    assert "IJB 1:1" in succeed("evaluate", folder / "model", f"ijb={folder}", *outputs)
    auc = json.loads((tmp_path / "out.json").read_text())["ijb"]["auc"]
    assert auc == pytest.approx(roc_auc_score(same, scores))
    assert (tmp_path / "out.html").read_text().count("<img") == 2

    people = write_people(tmp_path / "people", [3, *range(20, 30)], range(100, 104))
    options = ["--against", folder, "--out", tmp_path / "audit"]
    succeed("data", "audit", folder / "model", people, *options)
    assert (tmp_path / "audit" / "shared.csv").read_text().splitlines()[1].startswith("p003,")


def test_a_missing_image_is_found_before_any_work(tmp_path, ijb):
    folder = shutil.copytree(ijb[0], tmp_path / "set")
    (folder / "loose_crop" / "17.png").unlink()
    with pytest.raises(InputError, match=r"17\.png does not exist"):
        open_evaluation_set(str(folder))
