"""File systems that lack something, as their errors show it."""

import errno
import io
import os
from pathlib import Path

import pytest

from recognition import load_model
from tests.training.runs import checkpoint_steps, refusal, run, settings

MODEL = "model/model.safetensors"
LACKS = {
    "gcsfuse": {"rename folder": errno.ENOTSUP},
    "SMB": {"chmod": errno.EPERM, "symlink": errno.ENOTSUP},
    "Mountpoint": {
        "rename folder": errno.ENOSYS,
        "rename": errno.ENOSYS,
        "chmod": errno.EPERM,
        "symlink": errno.ENOSYS,
        "append": errno.EPERM,
        "overwrite": errno.EPERM,
    },
}


def restrict(monkeypatch, folder, lacks):
    def guard(module, name, needs):
        real = getattr(module, name)

        def guarded(*arguments, **options):
            path = arguments[name == "symlink"]
            if not isinstance(path, int) and Path(path).is_relative_to(folder):
                number = lacks.get(needs(Path(path), *arguments[1:]))
                if number:
                    raise OSError(number, os.strerror(number), str(path))
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, guarded)

    def opening(path, mode="r", *_):
        return "append" if "a" in mode else "overwrite" if "w" in mode and path.exists() else None

    for name in ("rename", "replace"):
        guard(os, name, lambda path, _: "rename folder" if path.is_dir() else "rename")
    for name in ("chmod", "symlink", "unlink"):
        guard(os, name, lambda *_, name=name: name)
    guard(io, "open", opening)


@pytest.mark.parametrize("kind", LACKS)
def test_a_run_trains_saves_and_resumes(faces, unseen, trained, tmp_path, monkeypatch, kind):
    restrict(monkeypatch, tmp_path, LACKS[kind])
    more = ["checkpoint.every_steps=3", f"eval.sets=[{unseen}]", "log.tensorboard=true"]
    run(settings(faces, tmp_path, *more, "train.stop_after_steps=7"))
    run(settings(faces, tmp_path, *more))
    assert (tmp_path / MODEL).read_bytes() == (trained / MODEL).read_bytes()
    assert checkpoint_steps(tmp_path) == [9, 12]
    assert len(list(tmp_path.glob("tensorboard/*"))) == 1
    assert not list(tmp_path.rglob(".partial*"))
    assert load_model(tmp_path / "best").embedding_dim == 16


def test_a_mount_that_cannot_delete_is_refused_at_once(faces, tmp_path, monkeypatch):
    restrict(monkeypatch, tmp_path, LACKS["Mountpoint"] | {"unlink": errno.EPERM})
    assert "output_dir=s3://" in refusal(settings(faces, tmp_path))
    assert not (tmp_path / "config.yaml").exists()


def test_a_mount_that_can_lose_a_save_is_refused(faces, tmp_path, monkeypatch):
    monkeypatch.setattr("recognition.storage.mounts._mount_type", lambda _: "fuse.rclone a:b")
    assert "output_dir=s3://" in refusal(settings(faces, tmp_path))
    assert not list(tmp_path.iterdir())
