import json
import os
from unittest import mock

import pytest
import torch.distributed as dist

import recognition
from recognition.errors import LeaseLost, PassingError
from recognition.jobs.command import main
from recognition.runs.claiming import RunPlace
from recognition.storage import lease
from tests.cli.commands import succeed
from tests.training.runs import refusal, run, settings, untimed, wait_until

MODEL = "model/model.safetensors"
SAVING = ("checkpoint.every_steps=3", "train.average=0.9")


def on_own_host(environment, cache, overrides):
    """No folder is shared with another rank."""
    own = {"XDG_CACHE_HOME": f"{cache}/{dist.get_rank()}"}
    with mock.patch.dict(os.environ, environment | own):
        run(overrides)


def aws_environment():
    return {
        key: value for key, value in os.environ.items() if key.upper().startswith(("AWS_", "NO_"))
    }


def steps_in(bucket):
    names = bucket.names("run/checkpoints/")
    return sorted({int(name[5:13]) for name in names if name.startswith("step-")})


def test_hosts_that_share_only_a_flaky_bucket_end_as_a_local_run(
    ranks, bucket, proxy, packed, unseen, tmp_path
):
    more = [*SAVING, f"eval.sets=[{unseen}]", "eval.every_steps=3"]
    local = tmp_path / "local"
    ranks(2, run, settings(packed, local, *more))
    overrides = settings(bucket.upload(packed, "set"), f"{bucket.url}/run", *more)
    proxy.fail_at_random(0.1)
    for attempt, stop in enumerate([["train.stop_after_steps=7"], []]):
        ranks(2, on_own_host, aws_environment(), tmp_path / str(attempt), overrides + stop)
    stored = bucket.contents("run/")
    for name in (MODEL, "average/model.safetensors", "best.json", "classes.jsonl"):
        assert stored[name] == (local / name).read_bytes()
    lines = [json.loads(line) for line in stored["metrics.jsonl"].splitlines()]
    expected = map(json.loads, (local / "metrics.jsonl").read_text().splitlines())
    assert untimed(lines) == untimed(expected)
    for step in steps_in(bucket):
        folder = f"checkpoints/step-{step:08d}"
        for name, file in json.loads(stored[f"{folder}/manifest.json"])["files"].items():
            assert len(stored[f"{folder}/{name}"]) == file["bytes"]
    assert not [name for name in stored if "partial" in name or "lease" in name]
    assert not any(b"made-up" in content for content in stored.values())
    assert not list(tmp_path.glob("*/*/recognition/remote/working/*"))


def test_a_run_resumes_on_other_numbers_of_hosts(ranks, bucket, faces, tmp_path):
    for place in (tmp_path / "local", f"{bucket.url}/run"):
        for size, stop in ((2, 4), (1, 8), (3, 12)):
            overrides = settings(faces, place, f"train.stop_after_steps={stop}")
            ranks(size, on_own_host, aws_environment(), tmp_path, overrides)
    assert bucket.get(f"run/{MODEL}") == (tmp_path / "local" / MODEL).read_bytes()
    assert steps_in(bucket) == [8, 12]


def test_unfinished_and_damaged_checkpoints_and_a_users_files(bucket, faces, trained, capsys):
    overrides = settings(faces, f"{bucket.url}/run", "checkpoint.every_steps=3")
    run([*overrides, "train.stop_after_steps=6"])
    bucket.put("run/checkpoints/step-00000003/notes.txt", b"mine")
    bucket.put("run/checkpoints/step-00000006/trainer.safetensors", b"damaged")
    bucket.put("run/checkpoints/step-00000009/centers-0-5.safetensors", b"of a killed job")
    run(overrides)
    printed = capsys.readouterr()
    assert "Resuming from step 3" in printed.out
    assert f"The model is {bucket.url}/run/model" in printed.out
    assert "working" not in printed.out + printed.err
    stored = bucket.contents("run/")
    assert stored[MODEL] == (trained / MODEL).read_bytes()
    assert steps_in(bucket) == [3, 9, 12]
    assert b"of a killed job" not in stored.values()
    assert b"damaged" in [content for name, content in stored.items() if "damaged-" in name]
    run(overrides)
    assert "already finished" in capsys.readouterr().out


def test_what_is_not_ours_is_not_replaced(bucket, faces):
    bucket.put("run/model/mine.pt", b"mine")
    assert "no checkpoint to resume from" in refusal(settings(faces, f"{bucket.url}/run"))
    assert bucket.contents("run/") == {"model/mine.pt": b"mine"}


def test_training_goes_on_while_an_upload_is_retried(bucket, proxy, faces, trained):
    class Recovery(recognition.Callback):
        def on_step(self, run):
            if run.step == 4:
                wait_until(lambda: run.logs.folder.is_struggling)
            if run.step == 11:
                proxy.fault = lambda *_: None

    proxy.fault = lambda method, path: "503" if "step-00000003" in path else None
    overrides = settings(faces, f"{bucket.url}/run", "checkpoint.every_steps=3")
    assert recognition.fit(*overrides, callbacks=[Recovery()]) == f"{bucket.url}/run"
    assert steps_in(bucket) == [3, 12]
    assert bucket.get(f"run/{MODEL}") == (trained / MODEL).read_bytes()


def test_a_store_that_stays_away_means_try_again(bucket, proxy, faces, capsys):
    proxy.fault = lambda method, path: "drop" if "step-00000006" in path else None
    more = ["checkpoint.every_steps=3", "checkpoint.background=false", "train.timeout_seconds=1"]
    with pytest.raises(SystemExit, match="75"):
        main(settings(faces, f"{bucket.url}/run", *more))
    assert "Step 6 is not saved" in capsys.readouterr().err
    assert steps_in(bucket) == [3]


@pytest.fixture(params=["bucket", "disk without locks"])
def place(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_PATIENCE_SECONDS", 0.1)
    if request.param == "bucket":
        bucket = request.getfixturevalue("bucket")
        return f"{bucket.url}/run", lambda: bucket.contents("run/")
    monkeypatch.setattr("recognition.runs.claiming._lock", lambda *_: None)
    folder = tmp_path / "run"
    return folder, lambda: {
        path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()
    }


def test_a_second_job_is_refused(place):
    with (
        RunPlace(place[0]).claimed(),
        pytest.raises(PassingError, match="already running"),
        RunPlace(place[0]).claimed(),
    ):
        pytest.fail("Both have the run.")


def test_a_job_that_wakes_after_a_takeover_writes_nothing(place, faces, monkeypatch):
    overrides = settings(faces, place[0], "checkpoint.every_steps=3", "checkpoint.background=false")
    before = {}

    class Pause(recognition.Callback):
        def on_step(self, _):
            if _.step == 5:
                run(overrides)
                before.update(place[1]())

    monkeypatch.setattr(lease.Lease, "_renew", lambda *_: None)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)
    with pytest.raises(LeaseLost):
        recognition.fit(*overrides, callbacks=[Pause()])
    assert any(str(name).endswith(MODEL) for name in before)
    assert place[1]() == before


def test_commands_fetch_only_what_they_need(bucket, proxy, packed, unseen, tmp_path, capsys):
    url, data = f"{bucket.url}/runs/a", bucket.upload(packed, "set")
    run(settings(data, url, f"eval.sets=[{unseen}]", "eval.every_steps=3"))
    best = json.loads(bucket.get("runs/a/best.json"))["model"]
    pairs = bucket.upload(unseen, "unseen")

    def large_files(*command):
        proxy.requests.clear()
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / os.urandom(4).hex())):
            succeed(*command)
        paths = (path.removeprefix(f"/{bucket.name}/") for _, path in proxy.requests)
        return {path for path in paths if path.endswith((".safetensors", ".rec"))}

    assert large_files("runs", f"{bucket.url}/runs", "--csv", tmp_path / "runs.csv") == set()
    assert f"{url}," in (tmp_path / "runs.csv").read_text()
    report = ["--report", tmp_path / "report.html"]
    wanted = {f"runs/a/{best}/model.safetensors"}
    assert large_files("evaluate", f"{url}/best", pairs, *report) == wanted
    assert large_files("export", f"{url}/model", "--out", tmp_path / "a.onnx") == {
        f"runs/a/{MODEL}"
    }
    bucket.put("shipped/a.onnx", (tmp_path / "a.onnx").read_bytes())
    assert recognition.load_model(f"{bucket.url}/shipped/a.onnx").embedding_dim == 16


@pytest.mark.parametrize("key", ["init_from", "continue_from", "teacher.model"])
def test_a_run_starts_from_one_in_a_bucket(bucket, faces, trained, tmp_path, key):
    for place, start in ((tmp_path, trained), (f"{bucket.url}/run", bucket.upload(trained, "old"))):
        run(settings(faces, place, f"{key}={start}", "train.max_steps=15"))
    assert bucket.get(f"run/{MODEL}") == (tmp_path / MODEL).read_bytes()
    assert not any(b"/remote/" in content for content in bucket.contents("run/").values())


def test_a_sweep(bucket, faces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["-m", *settings(faces, f"{bucket.url}/sweep", "seed=0,1")]) == 0
    assert {f"seed-{seed}/{MODEL}" for seed in (0, 1)} <= set(bucket.names("sweep/"))
    assert not list(tmp_path.glob("s3:*"))
