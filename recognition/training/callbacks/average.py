"""A moving average of the backbone's weights, which training itself never reads."""

import copy
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from recognition.backbones import Backbone
from recognition.distributed import failing_together
from recognition.runs.best import averaged
from recognition.training.callback import Callback, Run
from recognition.training.verification import Verification

_STEPS_FOR_STATISTICS = 20  # about as many as BatchNorm's running statistics remember


class Average(Callback):
    """With no `decay`, it does nothing."""

    def __init__(self, decay: float | None, verification: Verification) -> None:
        self._decay, self._verification = decay, verification
        self._means: dict[str, Tensor] = {}
        self._verified_step: int | None = None

    def on_start(self, run: Run) -> None:
        """Where the checkpoint has no average, it starts from the weights."""
        if not self._decay:
            return
        trained = {name: own for name, own in run.backbone.named_parameters() if own.requires_grad}
        self._weights = [weight.detach() for weight in trained.values()]
        self._means = {
            name: torch.empty_like(weight).copy_(self._means.get(name, weight.detach()))
            for name, weight in trained.items()
        }

    def on_step(self, run: Run) -> None:
        if not self._decay:
            return
        # Lower at first, so that a young run's average is not mostly its random start.
        decay = min(self._decay, run.step / (9 + run.step))
        means = list(self._means.values())
        with run.state.trainer.stopwatch.timing("backbone"):
            moves = torch._foreach_sub(self._weights, means)
            torch._foreach_mul_(moves, ~run.state.trainer.was_skipped * (1 - decay))
            torch._foreach_add_(means, moves)

    def on_verified(self, run: Run) -> None:
        if self._decay and run.step > 0:
            self._verify(run)

    def on_end(self, run: Run) -> None:
        if not (self._decay and run.is_finished):
            return
        if self._verified_step != run.step:
            self._verify(run)
        with failing_together():
            if run.rank == 0:
                assert self._verification.save_average is not None
                self._verification.save_average(run.logs.folder.average)

    def state_dict(self) -> dict[str, Tensor]:
        return self._means

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._means = dict(state) if self._decay else {}

    def _verify(self, run: Run) -> None:
        network, own = self._network(run), self._verification.fresh()
        values = own.run(network, run.device, self._verification.has_scored_large)
        run.log({averaged(key): value for key, value in values.items()})
        thresholds = own.thresholds() if run.rank == 0 else ()
        self._verification.save_average = partial(run.state.save_model, network, thresholds)
        self._verified_step = run.step

    @torch.no_grad()
    def _network(self, run: Run) -> Backbone:
        """BatchNorm is measured anew, as its running statistics belong to other weights."""
        with failing_together(), closing(run.batches.starting_at(0)) as stream:
            batches = list(islice(stream, _STEPS_FOR_STATISTICS))
        network, trainer = copy.deepcopy(run.backbone).train(), run.state.trainer
        for name, mean in self._means.items():
            network.get_parameter(name).copy_(mean)
        norms = [
            layer
            for layer in network.modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
        ]
        network.eval()  # Dropout would widen the variances beyond those in use.
        if norms:
            parts = (part for batch in batches for part in trainer.micro_batches(batch))
            for count, part in enumerate(parts, start=1):
                for norm in norms:
                    norm.train().momentum = 1 / count
                trainer.embed(part.images, network)
        return network.eval()
