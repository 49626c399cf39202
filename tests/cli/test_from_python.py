"""Python gets what the commands give."""

import json

import pytest

import recognition
from tests.cli.commands import succeed
from tests.drawn_faces import TINY, write_model, write_people


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    write_model(folder / "model", TINY | {"embedding_dim": 256, "width": 16}, images=256)
    write_people(folder / "people", range(12), range(4))
    write_people(folder / "few", range(2), range(2))
    write_people(folder / "probes", [3, 40], [9])
    return folder


def test_evaluate(folder, tmp_path):
    succeed("evaluate", folder / "model", folder / "people", "--json", tmp_path / "out.json")
    found = recognition.evaluate(folder / "model", [folder / "people"])
    assert found == json.loads((tmp_path / "out.json").read_text())
    assert found["people"].accuracy > 0.9


def test_identify(folder, tmp_path):
    photos, model = sorted(folder.glob("probes/*/*")), recognition.Recognizer(folder / "model")
    options = ["--gallery", folder / "people", "--aligned", "--threshold", 0.5]
    succeed("identify", folder / "model", *photos, *options, "--json", tmp_path / "out.json")
    found = {
        str(photo): model.identify(photo, folder / "people", threshold=0.5) for photo in photos
    }
    written = {photo: [own.as_json() for own in answers] for photo, answers in found.items()}
    assert written == json.loads((tmp_path / "out.json").read_text())
    assert [answer.identity for (answer,) in found.values()] == ["p003", None]
    enrolled = model.enrol(folder / "people", threshold=0.5)
    assert model.identify(photos[0], enrolled) == found[str(photos[0])]


def test_no_verdict_is_an_error_and_never_a_stranger(folder):
    with pytest.raises(recognition.InputError, match="no verdict"):
        recognition.Recognizer(folder / "model").identify(folder / "few/p000/0.png", folder / "few")
