import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from recognition import InputError, Recognizer
from recognition.data import ALIGNMENT_TEMPLATE, RecordIODataset, open_images
from recognition.inference.stored import write_embeddings
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import SIZE, draw, naive_features, unit, write_model, write_people

ARRAYS = ("paths", "embeddings", "norms", "quality", "model")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embed")
    write_model(folder / "model")
    write_people(folder / "people", {"ann": 0, "bob lee": 1, "Zoë": 2}, range(3))
    return folder


def embed(folder, images, out, *options):
    succeed("embed", folder / "model", images, "--out", out, *options)
    if out.is_dir():
        return {name: np.load(out / f"{name}.npy", mmap_mode="r") for name in (*ARRAYS, "labels")}
    return dict(np.load(out))


@pytest.mark.parametrize("out", ["faces.npz", "faces"])
def test_each_path_gets_its_embedding_and_norm(folder, tmp_path, out):
    saved = embed(folder, folder / "people", tmp_path / out, "--batch-size", 4)
    assert sorted(saved) == sorted([*ARRAYS, "labels"])
    assert list(saved["labels"]) == [path.partition("/")[0] for path in saved["paths"]]
    assert set(saved["paths"]) == {
        f"{n}/{i}.png" for n in ("ann", "bob lee", "Zoë") for i in range(3)
    }
    pictures = [Image.open(folder / "people" / path) for path in saved["paths"]]
    features = naive_features(folder / "model", pictures) / 2
    np.testing.assert_allclose(saved["embeddings"], unit(features), atol=1e-5)
    np.testing.assert_allclose(saved["norms"], np.linalg.norm(features, axis=1), rtol=1e-5)


def test_a_list_keeps_its_order(folder, tmp_path):
    paths = ["people/bob lee/2.png", "people/ann/0.png"]
    (folder / "list.txt").write_text("\n".join(paths))
    saved = embed(folder, folder / "list.txt", tmp_path / "out.npz", "--no-flip")
    features = naive_features(folder / "model", [draw(1, 2), draw(0, 0)], flip=False)
    assert saved["paths"].tolist() == paths
    np.testing.assert_allclose(saved["embeddings"], unit(features), atol=1e-5)


def test_recordio_images_are_named_by_key(folder, fixtures, tmp_path):
    records = fixtures / "formats" / "insightface"
    saved, dataset = embed(folder, records, tmp_path / "out.npz"), RecordIODataset(records)
    assert saved["paths"].tolist() == [str(key) for key in range(1, len(dataset) + 1)]
    last = dataset.picture(len(dataset) - 1).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    assert saved["embeddings"][-1] @ unit(naive_features(folder / "model", [last]))[0] > 0.9999


def test_landmarks_align_each_image(folder, tmp_path, caplog):
    (tmp_path / "loose").mkdir()
    lines = []
    for person, corner in enumerate([(3, 20), (25, 4)]):
        loose = Image.new("RGB", (70, 60))
        loose.paste(draw(person, 0), corner)
        loose.save(tmp_path / "loose" / f"{person}.png")
        points = (ALIGNMENT_TEMPLATE * SIZE / 112 + corner + 1e-7).ravel()
        lines.append(f"{person}.png {' '.join(map(str, points))}\n")
    landmarks, out = tmp_path / "landmarks.txt", tmp_path / "out.npz"
    landmarks.write_text("".join(reversed(lines)))
    saved = embed(folder, tmp_path / "loose", out, "--landmarks", landmarks)
    expected = unit(naive_features(folder / "model", [draw(0, 0), draw(1, 0)]))
    assert (saved["embeddings"] * expected).sum(axis=1).min() > 0.999

    landmarks.write_text(lines[0])
    saved = embed(folder, tmp_path / "loose", out, "--landmarks", landmarks, "--overwrite")
    assert saved["paths"].tolist() == ["0.png"]
    assert f"have no landmarks in {landmarks}: '1.png'. They are left out." in caplog.text


def test_several_files_and_folders_are_named_as_they_were_typed(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    out = tmp_path / "out.npz"
    succeed("embed", "model", "people/ann/2.png", "people/Zoë/", "--out", out, "people/ann/0.png")
    paths = ["people/ann/2.png", *(f"people/Zoë/{n}.png" for n in range(3)), "people/ann/0.png"]
    assert np.load(out)["paths"].tolist() == paths
    expected = unit(naive_features("model", map(Image.open, paths)))
    np.testing.assert_allclose(np.load(out)["embeddings"], expected, atol=1e-5)


def test_two_ranks_write_the_arrays_of_one(ranks, folder, tmp_path):
    alone = embed(folder, folder / "people", tmp_path / "one.npz", "--batch-size", 2)
    for shared in ranks(2, embed, folder, folder / "people", tmp_path / "2.npz", "--batch-size", 2):
        np.testing.assert_equal(shared, alone)


def test_a_failure_leaves_the_earlier_file(folder, tmp_path):
    people = shutil.copytree(folder / "people", tmp_path / "people")
    (people / "ann" / "1.png").write_bytes(b"")
    (tmp_path / "out.npz").write_text("earlier")
    message = refusal(
        "embed", folder / "model", people, "--out", tmp_path / "out.npz", "--overwrite"
    )
    assert "ann/1.png cannot be read" in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npz", "people"]
    assert (tmp_path / "out.npz").read_text() == "earlier"


@pytest.mark.parametrize("out", ["out.npy", "people/ann/0.png/out.npz"])
def test_a_place_that_cannot_take_the_arrays_is_refused(folder, out):
    arguments = [folder / "model", folder / "people", "--out", folder / out]
    assert "Cannot write" in refusal("embed", *arguments)


class WideEmbedder:
    embedding_dim, group = 2**18, None

    def stream(self, images, graded):
        for index in range(len(images)):
            yield index, torch.full((1, self.embedding_dim + graded), index + 1.0)


def test_embeddings_are_written_as_they_come(folder, tmp_path):
    images = open_images(folder / "people")
    tracemalloc.start()
    write_embeddings(WideEmbedder(), images, tmp_path / "out.npz", "digest")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    saved = np.load(tmp_path / "out.npz")
    assert peak < saved["embeddings"].nbytes / 3
    assert saved["norms"].tolist() == [512 * (index + 1) for index in range(9)]


def test_a_whole_photograph_is_refused_until_the_user_says_what_it_is(folder, tmp_path):
    people = write_people(tmp_path / "people", range(9), range(4))
    draw(0, 0, size=250).save(photo := people / "p000" / "0.png")
    model, out = folder / "model", ["--out", tmp_path / "out.csv"]
    for arguments in (
        ["embed", model, people, "--out", tmp_path / "out.npz"],
        ["evaluate", model, people, "--all-pairs"],
        ["import", model, tmp_path / "imported", "--calibrate", people],
        ["data", "cluster", model, people, "--threshold", 0.5, *out],
        ["data", "audit", model, people, "--out", tmp_path / "audit"],
    ):
        message = refusal(*arguments)
        assert "p000/0.png is 250×250" in message
        assert ("--detect" in message) == ("--detect" in succeed(*arguments[:2], "--help"))
        succeed(*arguments, "--aligned")
    with pytest.raises(InputError, match=r"250×250.*detector=None"):
        Recognizer(model).embed([photo])
    assert Recognizer(model, detector=None).compare(photo, draw(0, 0)) > 0.99
    assert len(Recognizer(model).embed([draw(0, 0, size=112)])) == 1
