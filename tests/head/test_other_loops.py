"""The programs in examples/, on two ranks, against the plain loop."""

import os
from unittest import mock

import pytest
import torch
from torch import nn

from recognition import CenterLamb, Lamb, PartialFC
from recognition.distributed import rank
from tests.training.runs import assert_identical

DIM, CLASSES = 5, 23


def network():
    """Two ranks split these unevenly, and one gets nothing of PReLU's slope."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.PReLU(), nn.Linear(6, DIM))


def batches():
    generator = torch.Generator().manual_seed(rank())
    return [
        (torch.randn(4, 6, generator=generator), torch.randint(CLASSES, (4,), generator=generator))
        for _ in range(3)
    ]


def plain():
    backbone, head = network(), PartialFC(DIM, CLASSES, sample_rate=0.5)
    wrapped = nn.parallel.DistributedDataParallel(backbone)
    optimizers = Lamb(backbone.parameters(), lr=0.01), CenterLamb(head, lr=0.01)
    for images, labels in batches():
        head(wrapped(images), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return backbone, head


def lightning(backbone, steps, save_to, restore=None):
    from lightning_fabric.plugins.environments import TorchElasticEnvironment
    from pytorch_lightning import Trainer

    from examples.with_lightning import Faces

    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=TorchElasticEnvironment(),
        max_epochs=2 if restore else 1,
        use_distributed_sampler=False,
        barebones=True,
    )
    steps = torch.utils.data.DataLoader(steps, batch_size=None)
    trainer.fit(module := Faces(backbone, DIM, CLASSES), steps, ckpt_path=restore)
    trainer.save_checkpoint(save_to)
    return module.head


def accelerate(backbone, *more):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    from examples.with_accelerate import train

    accelerator = Accelerator(cpu=True)
    try:
        assert accelerator.num_processes == 2
        return train(accelerator, backbone, DIM, CLASSES, *more)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def fsdp(backbone, *more):
    from torch.distributed.device_mesh import init_device_mesh

    from examples.with_fsdp import train

    return train(init_device_mesh("cpu", (2,)), backbone, DIM, CLASSES, *more)


def tensors_of(backbone, head):
    whole = [getattr(weight, "full_tensor", weight.detach)() for weight in backbone.parameters()]
    return [*whole, head.centers]


def compare(loop, folder):
    expected, steps = tensors_of(*plain()), batches()
    torchrun = {"RANK": rank(), "LOCAL_RANK": rank(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    with mock.patch.dict(os.environ, {key: str(value) for key, value in torchrun.items()}):
        whole = tensors_of(backbone := network(), loop(backbone, steps, folder / "whole"))
        loop(network(), steps[:2], folder / "stopped")
        head = loop(backbone := network(), steps[2:], folder / "resumed", folder / "stopped")
    torch.testing.assert_close(whole, expected, rtol=0, atol=1e-6)
    assert_identical(tensors_of(backbone, head), whole)


@pytest.mark.parametrize("loop", [lightning, accelerate, fsdp])
def test_three_steps_match_the_plain_loop_also_across_a_restore(ranks, tmp_path, loop):
    ranks(2, compare, loop, tmp_path)
