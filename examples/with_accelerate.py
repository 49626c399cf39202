"""Partial FC in Accelerate, whose save_state and load_state hold every rank's centres."""

from recognition import CenterLamb, Lamb, PartialFC


def train(accelerator, backbone, embedding_dim, num_classes, batches, save_to, restore=None):
    head = PartialFC(
        embedding_dim, num_classes, sample_rate=0.5, device=accelerator.device, whole_state=True
    )
    accelerator.register_for_checkpointing(head)  # It has no parameters for `prepare` to wrap.
    backbone, *optimizers = accelerator.prepare(
        backbone, Lamb(backbone.parameters(), lr=0.01), CenterLamb(head, lr=0.01)
    )
    if restore:
        accelerator.load_state(restore)
    for images, labels in batches:
        accelerator.backward(head(backbone(images), labels))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(save_to)
    accelerator.wait_for_everyone()
    return head
