"""train.py, with a fault in rank 1's third step."""

import sys

from recognition.distributed import rank
from recognition.train import main
from recognition.training.step.trainer import Trainer

step = Trainer.launch


def failing_step(trainer, *arguments):
    if rank() == 1 and trainer.steps_done == 2:
        raise ValueError(f"a fault in step {trainer.steps_done + 1}")
    return step(trainer, *arguments)


Trainer.launch = failing_step
sys.exit(main())
