"""Makes likely what a busy machine makes possible: gloo frees a tensor as Python exits."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

_groups = []  # DDP keeps the group, and so its threads, in the same way.


class SlowToFree:
    def __del__(self, sleep=time.sleep):
        for _ in range(100):
            sleep(0.002)


def leave_a_tensor_to_gloo():
    _groups.append(dist.group.WORLD)
    dist.barrier()  # By now the threads have their names.
    cores = sorted(os.sched_getaffinity(0))
    for task in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(task.name), {cores[dist.get_rank() % len(cores)]})
        if "gloo_runloop" in (task / "comm").read_text():
            os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
    tensor = torch.ones(4)
    tensor.attached = SlowToFree()
    dist.all_reduce(tensor)
