import gc
import os
from pathlib import Path

import pytest

# Set before PyTorch loads, and inherited by every process that a test starts.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("WANDB_API_KEY", None)
os.environ.pop("WANDB_MODE", None)
os.environ["HF_HUB_OFFLINE"] = "1"

from tests.drawn_faces import write_people
from tests.ranks import RankPool
from tests.training.runs import run, settings


def pytest_collection_finish():
    """What is imported by now stays, so the garbage collector need not keep searching it."""
    gc.freeze()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def shared():
    """The folder with real photographs and lists, which cannot be committed."""
    folder = os.environ.get("RECOGNITION_SHARED")
    if not folder or not Path(folder, "faces").is_dir():
        pytest.skip("RECOGNITION_SHARED does not name a folder with faces/ and lists/")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n, function, *args)` calls a module-level function on n real processes.

    Triton's kernels run in its interpreter there.
    """
    pool = RankPool(TRITON_INTERPRET="1")
    yield pool.run
    pool.close()


@pytest.fixture
def marks(monkeypatch):
    """Commands detect with the stand-in, which this returns."""
    from tests.marked_faces import MarkFinder

    finder = MarkFinder()
    monkeypatch.setattr("recognition.cli.options.YuNet", lambda path: finder)
    return finder


@pytest.fixture
def yunet(shared, tmp_path, monkeypatch):
    """The real detector's file. The copy that commands keep at hand stays within the test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shared / "models" / "face_detection_yunet_2023mar.onnx"


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """23 people, which no number of ranks here divides, with 4 images each."""
    return write_people(tmp_path_factory.mktemp("faces"), range(23), range(4))


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("sets") / "unseen", range(50, 60), range(4), 1.5)


@pytest.fixture(scope="session")
def trained(faces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(settings(faces, folder))
    return folder


@pytest.fixture(scope="session", autouse=True)
def _autograd_without_device_threads():
    """The first backward pass starts a thread for each device that PyTorch knows by then.

    A test can make one known, and a process that has such threads cannot train after a fork.
    """
    import torch

    torch.ones((), requires_grad=True).backward()
