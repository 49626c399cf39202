import csv
import json

import numpy as np
import pytest
from PIL import Image

from tests.cli.commands import refusal, succeed


def write_run(folder, accuracies, settings="", finished=True):
    (folder / ("model" if finished else "checkpoints")).mkdir(parents=True)
    text = f"output_dir: '{folder}'\nseed: 0\ncheckpoint: {{best_metric: null}}\n{settings}"
    (folder / "config.yaml").write_text(text)
    lines = [
        {
            "step": 10 * n,
            "train/loss": len(accuracies) + 4.0 - n,
            "eval/a/accuracy": own,
            "eval/a/auc": n / 8,
        }
        for n, own in enumerate(accuracies)
    ]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(own)}\n" for own in lines))


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "s" / "old", [0.9, 0.6, 0.8, 0.8, 0.7], "init_from: null")
    tuned = "init_from: =1+1\nhead: {weight: 0.5}\nlater: 1"
    write_run(tmp_path / "s" / "more" / "$tuned$", [0.9, 0.7], tuned, finished=False)
    with (tmp_path / "s" / "old" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 50, "train/lo')


@pytest.mark.usefixtures("sweep")
def test_the_table_has_what_differs_and_the_best_step(tmp_path):
    (tmp_path / "s" / "multirun.yaml").touch()
    out = succeed("runs", "s/multirun.yaml", "--csv", "t.csv", "s", "s/old", "--plot", "c.png")
    assert [" ".join(line.split()) for line in out.splitlines()[2:5]] == [
        "run init_from head.weight state step train/loss best_step eval/a/accuracy",
        "more/$tuned$ =1+1 0.5 unfinished 10 5.0000 0 0.9000",
        "old null 1.0 finished 40 5.0000 20 0.8000",
    ]
    with (tmp_path / "t.csv").open() as file:
        tuned, old = csv.DictReader(file)
    assert (tuned["init_from"], old["run"], old["eval/a/auc"]) == ("'=1+1", "s/old", "0.25")
    pixels = np.asarray(Image.open("c.png"))
    for half in np.array_split(pixels[:300], 2, axis=1):  # The loss, and the accuracy
        for colour in ((31, 119, 180), (255, 127, 14)):
            assert (half == colour).all(axis=2).any()
    succeed("runs", "s", "--csv", "t.csv")


def test_many_differing_settings_go_only_to_the_csv(tmp_path):
    for run in range(2):
        settings = "\n".join(f"key{number}: {run}" for number in range(9))
        write_run(tmp_path / "s" / str(run), [0.6, 0.7], settings)
    out = succeed("runs", tmp_path / "s", "--csv", tmp_path / "t.csv")
    assert "differ in 9 settings" in out
    assert "key0" not in out
    with (tmp_path / "t.csv").open() as file:
        assert [row["key8"] for row in csv.DictReader(file)] == ["0", "1"]


@pytest.mark.usefixtures("sweep")
def test_bad_arguments_destroy_nothing(tmp_path):
    (tmp_path / "list.csv").write_text("path,label\n")
    assert "--overwrite" in refusal("runs", "s", "--csv", "list.csv")
    assert "must end in" in refusal("runs", "s", "--csv", "s/old/metrics.jsonl")
    assert "must end in .csv" in refusal("runs", "s", "--csv", "table.txt")
    assert f"{tmp_path / 'none'} holds no run" in refusal("runs", "s", "none")
    (tmp_path / "s" / "old" / "config.yaml").write_text("- [")
    assert "s/old/config.yaml is not a run's settings" in refusal("runs", "s")
