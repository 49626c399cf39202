"""Partial FC in Lightning: Trainer(strategy="ddp").fit(Faces(backbone, 512, classes), loader)."""

import pytorch_lightning as lightning

from recognition import CenterLamb, Lamb, PartialFC


class Faces(lightning.LightningModule):
    def __init__(self, backbone, embedding_dim, num_classes):
        super().__init__()
        self.backbone, self.sizes, self.head = backbone, (embedding_dim, num_classes), None
        self.automatic_optimization = False  # There are two optimizers.

    def configure_model(self):
        # Only now do the ranks exist, over which the head spreads its centres.
        if self.head is None:
            self.head = PartialFC(*self.sizes, sample_rate=0.5, whole_state=True)

    def configure_optimizers(self):
        return Lamb(self.backbone.parameters(), lr=0.01), CenterLamb(self.head, lr=0.01)

    def training_step(self, batch):
        images, labels = batch
        self.manual_backward(self.head(self.backbone(images), labels))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
