"""compare, identify and cluster, and --detect in evaluate."""

import json
import re
import shutil

import pytest

from recognition import Recognizer
from recognition.data import open_dataset
from recognition.data.images import decode_image
from recognition.errors import InputError
from tests.browser import in_chromium, needs_chromium
from tests.cli.commands import command, refusal, succeed
from tests.marked_faces import MarkFinder, marked_face, write_album, write_marks_model

pytestmark = pytest.mark.usefixtures("marks")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for person in range(100):
        (folder / "others" / f"p{person}").mkdir(parents=True)
        for shot in range(2):
            marked_face(200 + person, shot).save(folder / "others" / f"p{person}" / f"{shot}.png")
    bare = write_marks_model(folder / "bare")
    succeed("import", bare, folder / "calibrated", "--calibrate", folder / "others")
    return bare, folder / "calibrated"


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    people = {f"people/p{n}/{shot}.png": [(n, shot)] for n in range(6) for shot in range(2)}
    asked = {"a.png": [(0, 5)], "group.png": [(50, 0), (3, 5)], "view.png": []}
    return write_album(tmp_path, people | asked)


@pytest.mark.usefixtures("photos")
def test_compare_answers_at_a_stated_rate_or_says_how_to_calibrate(models):
    bare, model = models
    recognizer = Recognizer(model, MarkFinder())
    printed = succeed("compare", model, "a.png", "people/p0/0.png", "--far", 0.01)
    assert "the same person" in printed
    assert (
        f"{recognizer.thresholds[0.01].cosine:.4f}, for a FAR of 0.01, measured on others"
        in printed
    )
    expected = recognizer.compare("a.png", "people/p0/0.png")
    assert float(re.search(r"Cosine ([\d.]+\d)", printed)[1]) == pytest.approx(expected, abs=0.02)
    result = command("compare", model, "a.png", "group.png")
    assert "different people" in result.out
    assert "group.png shows several faces" in result.err

    printed = succeed("compare", bare, "a.png", "a.png")
    assert "Cosine 1.0000\n" in printed
    assert "--calibrate SET" in printed
    assert "the same person" in succeed("compare", bare, "a.png", "group.png", "--threshold", -1)
    assert "No face was found in view.png" in refusal("compare", model, "a.png", "view.png")
    assert "Cosine" in succeed("compare", model, "a.png", "view.png", "--aligned")


def identify(model, *arguments):
    result = command("identify", model, *arguments, "--gallery", "people", "--json", "out.json")
    with open("out.json") as file:  # noqa: PTH123
        return result, json.load(file)


@pytest.mark.usefixtures("photos")
def test_identify_names_each_face_and_says_nobody_for_a_stranger(models):
    result, answers = identify(models[1], "./a.png", "group.png", "view.png", "absent.png")
    names = {photo: [face["identity"] for face in faces] for photo, faces in answers.items()}
    assert names == {"./a.png": ["p0"], "group.png": [None, "p3"], "view.png": []}
    left, _, right, _ = answers["group.png"][1]["box"]
    assert 10 < left < 66 < right < 122
    assert "group.png: nobody" in result.out
    assert "at most 1.01% of strangers" in result.out  # 1e-3 for a pair, of 6 people with 2 faces
    assert (result.status, "absent.png cannot be read" in result.err) == (1, True)


def test_five_people_need_no_calibration_and_fewer_get_no_verdict(models, photos):
    result, answers = identify(models[0], "a.png", "group.png")
    verdicts = [(face["verdict"], face["identity"]) for own in answers.values() for face in own]
    assert verdicts == [("known", "p0"), ("stranger", None), ("known", "p3")]
    assert (result.status, "not proven for your faces" in result.out) == (0, True)
    assert identify(models[0], "a.png", "--far", 0.001)[0].status == 1

    for name in ("p4", "p5"):
        shutil.rmtree(photos / "people" / name)
    result, answers = identify(models[0], "a.png")
    ((face,),) = answers.values()
    assert (result.status, face["verdict"], face["nearest"]) == (1, "none", "p0")
    assert "identity" not in face
    assert "enrol 5 or more people" in result.err


def test_only_what_has_changed_in_a_gallery_is_embedded_again(models, photos):
    def ask(*options):
        result, answers = identify(models[1], "a.png", *options)
        return int(re.search(r"(\d+) had to be", result.err)[1]), answers["a.png"][0]["identity"]

    assert [ask(), ask()] == [(12, "p0"), (0, "p0")]
    write_album(photos / "people", {"p4/0.png": [(0, 5)], "p5/2.png": []})
    assert [ask(), ask(), ask("--no-flip")] == [(1, "p4"), (0, "p4"), (12, "p4")]
    (photos / "people" / "p4").rename(photos / "people" / "zoe")
    assert ask()[1] == "zoe"


def test_an_unreadable_photograph_is_enrolled_once_it_can_be_read(models, photos, caplog):
    write_album(photos / "people", {"zoe/0.png": [(0, 5)], "p5/2.png": []})

    def without_a_decoder(data, where, **options):
        if "zoe" in where:
            raise InputError(f"{where} cannot be read.")
        return decode_image(data, where, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("recognition.data.photo.decode_image", without_a_decoder)
        assert identify(models[1], "a.png")[1]["a.png"][0]["identity"] == "p0"
    assert "1 photograph(s)" in caplog.text
    assert identify(models[1], "a.png")[1]["a.png"][0]["identity"] == "zoe"
    with pytest.MonkeyPatch.context() as patch:  # The one without a face is not searched again.
        patch.delattr("recognition.inference.subjects.Sighting.prominences")
        assert identify(models[1], "a.png")[0].status == 0


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_cluster_writes_a_list_that_trains(models, tmp_path, is_calibrated):
    owners = {f"#{n}.png": n % 5 if n < 20 else 0 for n in range(23)}
    pile = write_album(
        tmp_path / "pile", {name: [(own, n)] for n, (name, own) in enumerate(owners.items())}
    )
    write_album(pile, {"view.png": []})
    (pile / "broken.jpg").write_text("")
    arguments = [
        "data",
        "cluster",
        models[is_calibrated],
        pile,
        "--detect",
        "--out",
        pile / "p.csv",
    ]
    printed = succeed(*arguments)
    assert "23 faces make 5 people" in printed
    assert "other faces are left out" in printed
    dataset = open_dataset(pile / "p.csv")
    pairs = {(owners[dataset.image_name(i)], label) for i, label in enumerate(dataset.labels)}
    assert (len(dataset), len(pairs), (0, 0) in pairs) == (23, 5, True)
    assert "--overwrite" in refusal(*arguments)
    assert "again with --overwrite" in printed
    assert "make 1 people" in succeed(*arguments, "--overwrite", "--threshold", -1)


@needs_chromium
def test_a_browser_shows_the_groups(models, tmp_path):
    names = [f'"><u>{shot}.png' for shot in range(3)]
    pile = write_album(tmp_path / "pile", {name: [(0, n)] for n, name in enumerate(names)})
    succeed("data", "cluster", models[1], pile, "--detect", "--out", tmp_path / "people.csv")
    script = "return all('img, u').map((own) => [own.title, own.naturalWidth]).sort();"
    assert in_chromium(tmp_path / "people.html", script) == [[name, 96] for name in names]


def evaluate(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("recognition.cli.options.YuNet", MarkFinder)
        return succeed("evaluate", *arguments, "--detect")


@pytest.mark.parametrize("size", [1, 2])
def test_an_undetected_face_counts_as_rejected(ranks, models, photos, size):
    write_album(photos / "people", {"p0/1.png": []})
    rows = [
        f"people/p{n % 6}/0.png people/p{(n + step) % 6}/1.png {1 - step}\n"
        for n in range(12)
        for step in (0, 1)
    ]
    (photos / "pairs.txt").write_text("".join(rows))
    write_album(photos / "probes", {f"p{n}/9.png": [(n, 9)] * (n != 2) for n in range(4)})
    sets = [photos / "pairs.txt", "--gallery", photos / "people", "--probes", photos / "probes"]
    outputs = ["--json", photos / "out.json", "--report", photos / "report.html"]
    printed = ranks(size, evaluate, models[0], *sets, *outputs)[0]
    figures = json.loads((photos / "out.json").read_text())
    assert "4 pair(s) with an" in " ".join(printed.split())
    assert (figures["pairs"]["undetected_pairs"], figures["pairs"]["pairs"]) == (4, 24)
    assert figures["pairs"]["tar_at_far_1e-1"] == pytest.approx(10 / 12)
    assert (figures["probes"]["undetected_probes"], figures["probes"]["rank_1"]) == (1, 0.75)
    assert "warning(s), which may name people" in (photos / "report.html").read_text()


@pytest.mark.usefixtures("photos")
def test_thin_evidence_raises_the_stated_rate_or_gives_no_answer(models, tmp_path):
    for people, words in ((12, "for a FAR of 0.05"), (5, "no verdict")):
        few = tmp_path / f"few{people}"
        for person in sorted((models[0].parent / "others").iterdir())[:people]:
            shutil.copytree(person, few / person.name)
            marked_face(200 + int(person.name[1:]), 7).save(few / person.name / "7.png")
        model = tmp_path / f"model{people}"
        assert "of 78 or more people" in succeed("import", models[0], model, "--calibrate", few)
        printed = succeed("compare", model, "a.png", "people/p0/0.png")
        assert words in printed
        assert "of 78 or more people" in printed
        assert ("the same person" in printed) == (people == 12)
        assert "no verdict" in succeed("compare", model, "a.png", "a.png", "--far", 0.001)
        assert "of strangers get a name" not in identify(model, "a.png")[0].out
        with pytest.raises(KeyError, match="of 25 or more people"):
            Recognizer(model).thresholds[0.01]


def test_a_large_gallery_is_its_own_evidence(models, photos):
    shutil.copytree(models[0].parent / "others", photos / "people", dirs_exist_ok=True)
    result, answers = identify(models[0], "people/p70/0.png", "group.png")
    assert "measured on the gallery (100 people)" in result.out
    assert [faces[0]["identity"] for faces in answers.values()] == ["p70", None]


def test_an_earlier_releases_thresholds_still_decide_but_promise_no_rate(models, photos):
    model = shutil.copytree(models[0], photos / "old")
    stored = [{"far": 0.001, "cosine": 0.5, "tar": 0.9, "set": "lfw", "mirror": True}]
    described = json.loads((model / "model.json").read_text()) | {"thresholds": stored}
    (model / "model.json").write_text(json.dumps(described))
    printed = succeed("compare", model, "a.png", "a.png")
    assert "the same person\nThe threshold is 0.5000" in printed
    assert "FAR" not in printed.replace("For a FAR of 0.001, calibrate", "")


def test_a_companion_is_not_enrolled_under_the_folders_name(models, photos):
    write_album(photos, {"people/p0/both.png": [(50, 1), (0, 3)], "companion.png": [(50, 2)]})
    assert identify(models[1], "companion.png")[1]["companion.png"][0]["identity"] is None
