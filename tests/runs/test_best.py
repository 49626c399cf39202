import pytest

from recognition import InputError
from recognition.runs.best import BestSoFar


def test_a_version_1_record_opens_whole(fixtures, tmp_path):
    best = BestSoFar.read(fixtures / "best_v1.json")
    assert (best.step, best.metric, best.value) == (2000, "eval/lfw/eer", 0.0125)
    best.write(tmp_path / "best.json", "checkpoints/step-00002000")
    assert (tmp_path / "best.json").read_text() == (fixtures / "best_v1.json").read_text()


def test_a_later_record_asks_for_an_upgrade(tmp_path):
    (tmp_path / "best.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        BestSoFar.read(tmp_path / "best.json")
