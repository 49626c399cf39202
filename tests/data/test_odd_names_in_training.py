import os

from recognition.data import open_dataset, read_exclusions
from tests.data.makers import write_files
from tests.drawn_faces import write_people
from tests.training.runs import run, settings


def test_a_run_lists_unreadable_images_of_any_name_and_saves(tmp_path):
    broken = {"p000/two\nlines.png", os.fsdecode(b"p001/\xff.png"), "p002/a\\b.png"}
    faces, out = write_people(tmp_path / "faces", range(4), range(4)), tmp_path / "run"
    write_files(faces, dict.fromkeys(broken, b"broken"))
    run(settings(faces, out, "train.max_steps=4", "data.max_unreadable_share=0.5"))
    assert (out / "model").exists()
    assert read_exclusions(out / "unreadable.txt") == (broken, set())
    assert len(open_dataset(faces, exclude=out / "unreadable.txt")) == 16
