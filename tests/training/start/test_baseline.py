"""What a run from a trained model may claim against that model."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from recognition import load_model
from recognition.data import PairSet, SyntheticDataset, normalize_images
from recognition.evaluation.metrics.roc import Roc
from recognition.jobs.composition import compose_config
from recognition.runs.results import ALL_PAIRS_KEY, read_run
from recognition.training.batches import build_batches, build_dataset
from recognition.training.build import build_teacher, build_trainer
from recognition.training.callbacks.regression import RegressionCheck
from recognition.training.start.baseline import LIKELY_LOSS, PROVEN_GAIN, Baseline
from recognition.training.start.models import open_teaching
from recognition.training.step.trainer import StopRequest
from tests.drawn_faces import TINY, draw, naive_features, unit, write_model, write_people
from tests.training.runs import metrics, run, settings


def compared(people):
    """A baseline that is wrong on half of everyone's pairs, and rows that are never wrong."""
    labels = np.repeat(range(people), 40)
    first = np.arange(len(labels))
    seconds = np.stack([first // 40 * 40 + (first + 1) % 40, (first + 40) % len(first)], axis=1)
    pairs = np.column_stack([first.repeat(2), seconds.ravel()])
    same = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    images = SyntheticDataset(len(labels), people, 16)
    baseline = Baseline({"set": PairSet(images, pairs, same, labels=labels)})
    noise = torch.randn(len(labels), 64, generator=torch.Generator().manual_seed(0))
    return baseline, functional.normalize(noise), torch.eye(64)[labels]


@pytest.mark.parametrize(("people", "is_proof"), [(5, False), (12, True)])
def test_five_people_prove_no_gain_however_many_pairs_they_have(people, is_proof):
    baseline, poor, perfect = compared(people)
    baseline.load_state_dict({"set": poor})
    assert (baseline.gains({"set": perfect})["set"] >= PROVEN_GAIN) == is_proof
    baseline.load_state_dict({"set": perfect})
    assert baseline.gains({"set": poor})["set"] < LIKELY_LOSS


def look_alikes(likeness, seed=0):
    """Sixty people with four faces each. The first ten are as alike as `likeness` says."""
    generator, labels = torch.Generator().manual_seed(seed), np.repeat(range(60), 4)
    rows = torch.eye(128)[labels] + 0.08 * torch.randn(240, 128, generator=generator)
    rows[:40, -1] += likeness
    return functional.normalize(rows), labels


def test_parting_look_alikes_is_a_gain_though_no_drawn_pair_shows_it():
    (crowded, labels), (parted, _) = look_alikes(2), look_alikes(0)
    first = np.arange(240)
    pairs = np.column_stack(
        [first.repeat(2), np.stack([first ^ 1, (first + 120) % 240], 1).ravel()]
    )
    same = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    baseline = Baseline({"set": PairSet(SyntheticDataset(240, 60, 16), pairs, same, labels=labels)})
    metric = f"eval/set/{ALL_PAIRS_KEY}"
    baseline.load_state_dict({"set": crowded})
    assert baseline.is_beaten({"set": parted}, metric)
    assert not baseline.is_beaten({"set": parted}, "eval/set/accuracy")
    lucky = [baseline.is_beaten({"set": look_alikes(2, seed)[0]}, metric) for seed in range(4)]
    assert not any(lucky)


def test_a_fine_tune_is_judged_over_all_pairs_of_a_crowd(ranks, faces, trained, tmp_path):
    crowd, out = write_people(tmp_path / "crowd", range(50, 100), range(3), 1.0), tmp_path / "run"
    extra = ["experiment=finetune", f"init_from={trained}", f"eval.sets=[{crowd}]"]
    ranks(2, run, settings(faces, out, *extra, "train.max_steps=2"))
    pictures = [draw(person, shot, 1.0) for person in range(50, 100) for shot in range(3)]
    rows, (first, second) = unit(naive_features(trained, pictures)), np.triu_indices(150, 1)
    expected = Roc((rows @ rows.T)[first, second], first // 3 == second // 3).tar_at(1e-3)
    best = read_run(out).best
    assert (best.metric, best.step) == (f"eval/crowd/{ALL_PAIRS_KEY}", 0)
    assert (best.value, (out / "best").resolve().name) == (pytest.approx(expected), "step-00000000")


def test_a_model_that_has_left_its_space_keeps_no_gallery():
    baseline, _, rows = compared(12)
    baseline.load_state_dict({"set": rows})
    assert [holds for holds, _ in baseline.verdicts({"set": rows})] == [True, True]
    galleries, thresholds = (words for _, words in baseline.verdicts({"set": rows.roll(20, 1)}))
    assert "old galleries do not hold" in galleries
    assert "old thresholds do not hold" in thresholds


def test_best_stays_the_starting_model_without_evidence(faces, trained, tmp_path, capsys):
    few, out = write_people(tmp_path / "few", range(50, 55), range(5), 1.5), tmp_path / "run"
    command = settings(
        faces, out, f"init_from={trained}", f"eval.sets=[{few}]", "eval.every_steps=3"
    )
    run([*command, "train.stop_after_steps=4"])
    run(command)
    assert ((out / "best").resolve().name, read_run(out).best.step) == ("step-00000000", 0)
    assert [line["step"] for line in metrics(out) if "unproven" in line] == [3, 6, 9, 12]
    printed = "".join(capsys.readouterr())
    assert "is still the starting model" in printed
    assert "old galleries" not in printed

    unchanged = ["experiment=harden", "optimizer.lr=0", "train.max_steps=1"]
    run([*command, *unchanged, f"output_dir={tmp_path / 'hard'}"])
    assert "On few, old galleries still hold" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("last", "gain", "warns"), [(0.935, -1.0, False), (0.935, -3.0, True), (0.8, -1.0, True)]
)
def test_a_fine_tune_is_said_to_end_worse_if_that_is_clear_or_large(caplog, last, gain, warns):
    verification = SimpleNamespace(embeddings={}, accuracies=lambda: {"set": last})
    baseline = SimpleNamespace(gains=lambda embeddings: {"set": gain})
    config, best = SimpleNamespace(init_from="model"), SimpleNamespace(step=None)
    check = RegressionCheck(config, verification, baseline, best)
    check.load_state_dict({"first_accuracies": {"set": 0.94}})
    check.on_end(SimpleNamespace(is_finished=True))
    assert (f"fell from 94.00% to {last:.2%}" in caplog.text) == warns


def test_hardening_aims_at_the_embedding_of_the_face_as_it_was(faces, trained, tmp_path):
    more = ["experiment=harden", f"init_from={trained}", "backbone.dropout=0"]
    config, cpu = compose_config(settings(faces, tmp_path, *more)), torch.device("cpu")
    dataset, teaching = build_dataset(config.data, 32, labelled=False), open_teaching(config)
    trainer = build_trainer(config, dataset, cpu, teacher=build_teacher(config, teaching, cpu))
    with closing(build_batches(config, dataset, cpu, teaching).starting_at(0)) as batches:
        batch = next(batches)
    views = (load_model(trained)(normalize_images(part.images)) for part in (batch, batch.on(cpu)))
    expected = (1.003 - torch.cosine_similarity(*views)).sqrt().mean().item()
    assert expected > 0.06
    assert trainer.step(batch, StopRequest()).values["loss_teacher"] == pytest.approx(
        expected, 1e-3
    )


def test_a_student_is_no_longer_than_its_teacher_unless_told(faces, tmp_path, capsys):
    teacher = write_model(tmp_path / "teacher", {**TINY, "embedding_dim": 24})
    for name, length in (("free", 24), ("told", 16)):
        command = settings(faces, tmp_path / name, "experiment=distill", f"teacher.model={teacher}")
        untyped = [key for key in command if "embedding_dim" not in key]
        run([*(untyped if name == "free" else command), "train.max_steps=1"])
        assert load_model(tmp_path / name).embedding_dim == length
        assert ("cannot share a gallery" in "".join(capsys.readouterr())) == (name == "told")
