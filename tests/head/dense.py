"""The reference: one process, whole matrices, the papers' formulas and plain autograd."""

import math

import torch
from torch.nn import functional


def combined(m1=1.0, m2=0.5, m3=0.0):
    return lambda cosines, norms: torch.cos(m1 * torch.acos(cosines) + m2) - m3


def shifting(formula):
    """arcface_torch's gradient: the margin is a constant shift of the cosine."""
    return lambda cosines, norms: cosines - cosines.detach() + formula(cosines.detach(), norms)


def dense_loss(cosines, labels, target_logit, scale=64.0, norms=None, negatives=None):
    """Each sample's loss, and the logits."""
    targets = cosines.gather(1, labels[:, None]).squeeze(1)
    with_margin = target_logit(targets, norms)
    others = cosines if negatives is None else negatives(cosines, targets)
    logits = scale * others.scatter(1, labels[:, None], with_margin[:, None])
    return functional.cross_entropy(logits, labels, reduction="none"), logits


class DenseHead:
    """Partial FC that updates only the rows sampled since its last step."""

    def __init__(self, centers, optimizer, lr, weight_decay, sub_centers=1):
        self.centers = centers.double().clone().requires_grad_()
        self.optimizer, self.lr, self.decay = optimizer, lr, weight_decay
        self.sub_centers = sub_centers
        self.mean, self.square = torch.zeros_like(self.centers), torch.zeros_like(self.centers)
        self.steps = torch.zeros(len(centers), 1, dtype=torch.float64)
        self.touched = torch.zeros(len(centers), dtype=torch.bool)

    def loss(self, embeddings, labels, classes, target_logit=None, negatives=None):
        embeddings, labels = embeddings[labels >= 0], labels[labels >= 0]
        self.touched.view(-1, self.sub_centers)[classes] = True
        units = functional.normalize(self.centers).unflatten(0, (-1, self.sub_centers))[classes]
        cosines = torch.einsum("bd,ckd->bck", functional.normalize(embeddings), units).amax(2)
        columns = (labels[:, None] == classes).int().argmax(1)
        assert torch.equal(classes[columns], labels), "a positive class was not sampled"
        losses, self.logits = dense_loss(
            cosines,
            columns,
            target_logit or shifting(combined()),
            64.0,
            embeddings.norm(dim=1),
            negatives,
        )
        return losses.mean()

    @torch.no_grad()
    def step(self):
        rows = self.touched
        weights, gradient = self.centers[rows], self.centers.grad[rows]
        if self.optimizer == "sgd":
            update = self.mean[rows] = 0.9 * self.mean[rows] + gradient + self.decay * weights
        else:
            self.steps[rows] += 1
            self.mean[rows] = 0.9 * self.mean[rows] + 0.1 * gradient
            self.square[rows] = 0.999 * self.square[rows] + 0.001 * gradient**2
            mean = self.mean[rows] / (1 - 0.9 ** self.steps[rows])
            square = self.square[rows] / (1 - 0.999 ** self.steps[rows])
            update = mean / (square.sqrt() + ADAM_EPS) + self.decay * weights
            if self.optimizer == "lamb":
                update *= weights.norm() / update.norm()
        self.centers[rows] = weights - self.lr * update
        self.centers.grad = None
        self.touched.zero_()


# Gradients here are about 100. A far smaller ε would blow the rounding error of an entry that
# happens to cancel up to a whole step. The default ε is tested in fp64.
ADAM_EPS = 1.0


class DenseAdaFace:
    mean, deviation = 20.0, 100.0

    def __call__(self, cosines, norms):
        norms = norms.detach().clip(0.001, 100)
        self.mean = 0.99 * self.mean + 0.01 * norms.mean()
        self.deviation = 0.99 * self.deviation + 0.01 * norms.std()
        z = (0.333 * (norms - self.mean) / (self.deviation + 1e-3)).clip(-1, 1)
        theta = cosines.clip(-0.999, 0.999).acos()
        return torch.cos((theta - 0.4 * z).clip(1e-3, math.pi - 1e-3)) - 0.4 * (1 + z)


def arcface_with_fallback(cosines, norms=None):
    theta = cosines.acos()
    return torch.where(theta + 0.5 < math.pi, torch.cos(theta + 0.5), cosines - 0.5 * math.sin(0.5))


class DenseCurriculum:
    t = 0.0

    def __call__(self, cosines, targets):
        self.t = 0.99 * self.t + 0.01 * targets.detach().mean()
        hard = cosines > torch.cos(targets.acos() + 0.5)[:, None]
        return torch.where(hard, cosines * (self.t + cosines), cosines)


def magface(cosines, norms):
    margins = 0.45 + (norms.clip(10, 110) - 10) * 0.35 / 100
    return torch.where(cosines > 0, torch.cos(cosines.acos() + margins), cosines)


def magface_penalty(norms):
    norms = norms.clip(10, 110)
    return 35 * (norms / 110**2 + 1 / norms).mean()
