import pytest
import torch
from torch import nn

from tests.training.runs import assert_identical, checkpoint, run, saved_tensors, settings


class Guess(nn.Module):
    """Its gradient depends on the labels alone, which differ between ranks."""

    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.tensor(1.0))

    def forward(self, images, embeddings, labels):
        return (self.value - labels).square().mean()


TERM = ["loss.type=tests.training.step.test_trained_loss.Guess", "train.clip_norm=null"]


def test_its_step_is_that_of_the_global_batch(ranks, faces, tmp_path):
    extra = ["train.max_steps=1", "train.batch_size=92", "train.accumulate=2", "loss.weight=0.5"]
    ranks(2, run, settings(faces, tmp_path, *TERM, *extra))
    # One epoch is the labels 0 to 22, with a mean of 11.
    found = saved_tensors(checkpoint(tmp_path, 1))["loss/value"]
    assert found == pytest.approx(1 - 0.04 * 0.5 * 2 * (1 - 11))


@pytest.mark.parametrize("optimizer", ["muon", "lamb"])
def test_it_resumes_exactly(faces, tmp_path, optimizer):
    for name, stop in (("whole", 3), ("stopped", 2), ("stopped", 3)):
        extra = [f"optimizer={optimizer}", f"train.stop_after_steps={stop}"]
        run(settings(faces, tmp_path / name, *TERM, *extra))
    whole, stopped = (
        saved_tensors(checkpoint(tmp_path / name, 3)) for name in ("whole", "stopped")
    )
    assert_identical(stopped, whole)
    assert whole["loss/value"] > 1
