import pytest

from tests.drawn_faces import write_people
from tests.training.runs import run, settings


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
