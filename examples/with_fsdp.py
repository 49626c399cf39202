"""Partial FC beside a backbone that FSDP2 shards. The head shards itself, so it stays outside."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from recognition import CenterLamb, Lamb, PartialFC


def train(mesh, backbone, embedding_dim, num_classes, batches, save_to, restore=None):
    fully_shard(backbone, mesh=mesh)
    head = PartialFC(embedding_dim, num_classes, sample_rate=0.5, device=mesh.device_type)
    optimizer, centers = Lamb(backbone.parameters(), lr=0.01), CenterLamb(head, lr=0.01)
    head_file = f"head-{mesh.get_rank()}.pt"

    def sharded_state():
        weights, moments = get_state_dict(backbone, optimizer)
        return {"model_state_dict": weights, "optim_state_dict": moments}

    if restore:
        checkpoint.load(state := sharded_state(), checkpoint_id=restore)
        set_state_dict(backbone, optimizer, **state)
        saved = torch.load(Path(restore, head_file), weights_only=True)
        head.load_state_dict(saved["head"])
        centers.load_state_dict(saved["centers"])
    for images, labels in batches:
        head(backbone(images), labels).backward()
        for stepped in (optimizer, centers):
            stepped.step()
            stepped.zero_grad()
    checkpoint.save(sharded_state(), checkpoint_id=save_to)
    saved = {"head": head.state_dict(), "centers": centers.state_dict()}
    torch.save(saved, Path(save_to, head_file))
    return head
