"""The examples that plug into the trainer, killed and resumed on two ranks."""

import io
import runpy
from contextlib import redirect_stdout
from unittest import mock

import pytest

from tests.training.runs import ROOT, TINY_NET, metrics, torchrun, untimed

SMALL = {
    "early_stopping": TINY_NET,
    "hard_negatives": TINY_NET,
    "layer_rates": ["backbone.image_size=16", "backbone.width=4", *TINY_NET[-3:]],
}


def run_script(script, overrides):
    with mock.patch("sys.argv", [script, *overrides]), redirect_stdout(printed := io.StringIO()):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return printed.getvalue()


@pytest.mark.parametrize("name", SMALL)
def test_it_is_killed_and_resumed_to_the_same_bytes(ranks, faces, tmp_path, name):
    def overrides_for(folder):
        overrides = [*SMALL[name], f"data.root={faces}", f"output_dir={tmp_path / folder}"]
        overrides += ["train.batch_size=8", "train.max_steps=24", "checkpoint.every_steps=11"]
        overrides += ["callbacks.die.type=tests.training.plugins.Die", "callbacks.die.step=17"]
        overrides += [f"callbacks.die.switch={switch}", "checkpoint.background=false"]
        return overrides

    script = f"examples/{name}.py"
    (switch := tmp_path / "switch").touch()
    with torchrun(overrides_for("killed"), tmp_path / "log", script=script) as job:
        assert job.wait(180) != 0
    switch.unlink()
    assert "Resuming from step 11." in ranks(2, run_script, script, overrides_for("killed"))[0]
    ranks(2, run_script, script, overrides_for("whole"))
    killed, whole = (
        tmp_path / folder / "model/model.safetensors" for folder in ("killed", "whole")
    )
    assert killed.read_bytes() == whole.read_bytes()
    assert untimed(metrics(tmp_path / "killed")) == untimed(metrics(tmp_path / "whole"))
