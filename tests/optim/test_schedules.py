import pytest
import torch
from torch.optim import lr_scheduler

from recognition.optim import Schedule


@pytest.mark.parametrize(
    ("options", "stock"),
    [
        ({"name": "polynomial", "power": 2}, lambda o: lr_scheduler.PolynomialLR(o, 20, 2)),
        (
            {"name": "cosine", "final_factor": 0.1},
            lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.1),
        ),
        ({"name": "step", "milestones": (9, 14)}, lambda o: lr_scheduler.MultiStepLR(o, (5, 10))),
    ],
)
def test_warm_up_then_pytorchs_decay(options, stock):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, expected = stock(optimizer), [0.25, 0.5, 0.75, 1]
    for _ in range(20):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    schedule = Schedule(total_steps=24, warmup_steps=4, **options)
    assert [schedule(step) for step in range(24)] == pytest.approx(expected)


def test_a_short_run_never_rises_faster_than_its_shortest_warm_up():
    def rates(total):
        schedule = Schedule("polynomial", total, total // 10, min_warmup_steps=20)
        return [schedule(step) for step in range(total)]

    assert rates(5) == pytest.approx([0.05, 0.1, 0.15, 0.2, 0.2])
    assert rates(300) == list(map(Schedule("polynomial", 300, 30), range(300)))


def test_a_schedule_without_a_formula_is_not_taken_for_another():
    with pytest.raises(ValueError, match="no formula"):
        Schedule("inverse_sqrt", 10)(5)
