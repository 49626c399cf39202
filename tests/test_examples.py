"""The examples that plug into the trainer, killed and resumed on two ranks."""

import pytest

from tests.training.runs import TINY_NET, metrics, torchrun, untimed

SMALL = {
    "early_stopping": TINY_NET,
    "hard_negatives": TINY_NET,
    "layer_rates": ["backbone.image_size=16", "backbone.width=4", *TINY_NET[-3:]],
}


@pytest.mark.parametrize("name", SMALL)
def test_it_is_killed_and_resumed_to_the_same_bytes(faces, tmp_path, name):
    def status_of(folder):
        overrides = [*SMALL[name], f"data.root={faces}", f"output_dir={tmp_path / folder}"]
        overrides += ["train.batch_size=8", "train.max_steps=24", "checkpoint.every_steps=11"]
        overrides += ["callbacks.die.type=tests.training.plugins.Die", "callbacks.die.step=17"]
        overrides += [f"callbacks.die.switch={switch}", "checkpoint.background=false"]
        with torchrun(overrides, tmp_path / "log", script=f"examples/{name}.py") as job:
            return job.wait(180)

    (switch := tmp_path / "switch").touch()
    assert status_of("killed") != 0
    switch.unlink()
    assert status_of("killed") == 0, (tmp_path / "log").read_text()
    assert "Resuming from step 11." in (tmp_path / "log").read_text()
    assert status_of("whole") == 0
    killed, whole = (
        tmp_path / folder / "model/model.safetensors" for folder in ("killed", "whole")
    )
    assert killed.read_bytes() == whole.read_bytes()
    assert untimed(metrics(tmp_path / "killed")) == untimed(metrics(tmp_path / "whole"))
