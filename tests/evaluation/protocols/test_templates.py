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
from recognition.evaluation.protocols.ijb import read_subjects, read_template_pairs
from recognition.evaluation.protocols.sets import open_evaluation_set
from recognition.inference import embedder as embedding
from recognition.inference.embedder import Embedder
from recognition.models import load_model
from tests.cli.commands import succeed
from tests.drawn_faces import SIZE, draw, naive_features, unit, write_model, write_people
from tests.training.runs import metrics, run, settings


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

    known = list(person_of)
    for name, chosen in (
        ("gallery_G1", known[:4]),
        ("gallery_G2", known[4:8]),
        ("probe_mixed", known[8:]),
    ):
        lines = [
            f"{t},{person_of[t]},img/{n}.jpg\n" for n, (t, _) in enumerate(rows) if t in chosen
        ]
        (folder / f"meta/ijbc_1N_{name}.csv").write_text(
            "TEMPLATE_ID,SUBJECT_ID,FILENAME\n" + "".join(lines)
        )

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
    return folder, scores, np.array(pairs)[:, 2] == 1, np.array(list(pooled.values()))


def run_in_small_parts(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(templates, "_SCORES_PER_BLOCK", 100)
        patch.setattr(embedding, "_IMAGES_PER_ROUND", 16)
        embedder = Embedder(load_model(folder / "model"), torch.device("cpu"), batch_size=5)
        outcome = open_evaluation_set(str(folder)).run(embedder, "")
    return outcome.scores, outcome.figures


def test_the_protocol_agrees_with_its_definition_on_any_number_of_ranks(ranks, ijb):
    folder, expected, same, _ = ijb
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
        ("template_pair_label", lambda rows: [r for r in rows if r[-1] == "0"], "as impostors"),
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
    folder, scores, same, _ = ijb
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


def searched(pooled, people, galleries, probes, fpir):
    """Rank 1 and TPIR, each the mean over the galleries."""
    figures = []
    for gallery in galleries:
        scores = pooled[probes] @ pooled[gallery].T
        mated, best = np.isin(people[probes], people[gallery]), scores.max(1)
        right = people[gallery][scores.argmax(1)] == people[probes]
        threshold = np.sort(best[~mated])[::-1][int(fpir * (~mated).sum())]
        figures.append([right[mated].mean(), (right & (best > threshold))[mated].mean()])
    return np.mean(figures, axis=0)


def test_one_to_many_agrees_with_its_definition():
    generator, people = np.random.default_rng(0), np.arange(660) % 60
    pooled = unit(generator.normal(size=(60, 16))[people] + 0.6 * generator.normal(size=(660, 16)))
    probes, *galleries = parts = np.arange(60, 660), np.arange(30), np.arange(30, 60)
    listed, *enrolled = (np.stack([part, people[part]], 1) for part in parts)
    figures = (
        templates.TemplateSearch(listed, enrolled).outcome(*[torch.tensor(pooled)] * 2).figures
    )
    expected = searched(pooled, people, galleries, probes, 0.01)
    assert 0 < expected[1] < expected[0] < 1
    assert [figures["rank_1"], figures["tpir_at_fpir_1e-2"]] == pytest.approx(expected)
    assert figures["tpir_at_fpir_1e-3"] is None


def test_a_header_says_which_column_is_which_and_a_template_has_one_subject(tmp_path):
    (path := tmp_path / "gallery.csv").write_text("SUBJECT_ID;TEMPLATE_ID\n5;9\n5;9\n9;5\n")
    assert read_subjects(path, np.array([5, 9])).tolist() == [[1, 5], [0, 9]]
    path.write_text("5,1\n5,2\n")
    with pytest.raises(InputError, match="line 2: this template has another subject"):
        read_subjects(path, np.array([5, 9]))


def test_the_command_reads_the_lists_of_one_to_many(tmp_path, ijb):
    folder, _, _, pooled = ijb
    outputs = ["--json", tmp_path / "out.json", "--report", tmp_path / "out.html"]
    assert "1:N" in succeed(
        "evaluate", folder / "model", f"ijb={folder}", "--one-to-many", *outputs
    )
    found = json.loads((tmp_path / "out.json").read_text())["ijb"]
    galleries, people = [np.arange(4), np.arange(4, 8)], np.arange(24) % 8
    assert found["rank_1"] == searched(pooled, people, galleries, np.arange(8, 24), 0)[0]
    assert found["mated_probes"] == found["non_mated_probes"] == 16


def test_training_scores_it_at_its_own_interval_and_the_mean_chooses_best(
    faces, unseen, tmp_path, ijb
):
    sets = f"eval.sets=[a={unseen},ijb={ijb[0]},b={faces}]"
    extra = ["eval.every_steps=2", "eval.large_every_steps=3", "train.max_steps=4"]
    run(settings(faces, tmp_path, sets, *extra, "checkpoint.best_metric=eval/mean_accuracy"))
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines if "eval/ijb/auc" in line] == [3, 4]
    succeed("evaluate", tmp_path, f"ijb={ijb[0]}", "--json", tmp_path / "out.json")
    auc = json.loads((tmp_path / "out.json").read_text())["ijb"]["auc"]
    assert lines[-1]["eval/ijb/auc"] == pytest.approx(auc)
    means = {
        line["step"]: (line["eval/a/accuracy"] + line["eval/b/accuracy"]) / 2 for line in lines
    }
    assert [line["eval/mean_accuracy"] for line in lines] == list(means.values())
    assert (tmp_path / "best").resolve().name == f"step-{max([2, 3, 4], key=means.get):08d}"
