"""The head's step, update included, against the floor and the baselines."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

from recognition.benchmark.head.baselines import DensePartialFC, Floor, metric_learning_arcface
from recognition.benchmark.measure import (
    PeakMemory,
    Row,
    interleaved,
    median_milliseconds,
    median_ratio,
)
from recognition.distributed import all_reduce, balanced_shard, rank, world_size
from recognition.errors import InputError
from recognition.head import CenterLamb, CenterSGD, PartialFC
from recognition.head.centers import initial_centers
from recognition.terminal import say
from recognition.training.memory import capacity

# Small, so that trained-like centres stay so. The rate does not change a step's work.
_LR = 1e-6
_CASES = [(100_000, 1.0, 128), (1_000_000, 0.1, 128), (500_000, 0.1, 1024)]


@dataclass(frozen=True)
class Case:
    classes: int
    sample_rate: float
    batch_size: int
    width: int

    def __str__(self) -> str:
        return f"{self.classes:,} classes, rate {self.sample_rate:g}, batch {self.batch_size:,}"

    def bytes_needed(self, contender: str) -> float:
        """Roughly, on one rank."""
        rows = self.classes / world_size()
        sampled = rows * (1 if contender == "pml" else self.sample_rate)
        copies = {"sgd": 2, "plain": 2, "sgd-bf16": 1.5, "lamb": 3, "dense": 4, "pml": 4}[contender]
        per_sampled = self.batch_size
        if contender in ("dense", "pml"):
            per_sampled = 3 * self.width + 8 * self.batch_size
        return 4 * (copies * rows * self.width + sampled * per_sampled)


def measure_head(
    cases: Sequence[tuple[int, float, int]] | None,
    dim: int,
    heads: Sequence[str],
    centers: Sequence[str],
    memory_gib: float | None,
    plot: Path | None,
    repeats: int,
    device: torch.device,
) -> Iterator[list[Row]]:
    limit, results = memory_gib * 2**30 if memory_gib else capacity(device) / 2, []
    for case, contender in product((Case(*shape, dim) for shape in cases or _CASES), heads):
        if case.batch_size % world_size():
            raise InputError(f"--case: make the batch a multiple of the {world_size()} ranks.")
        if case.bytes_needed(contender) <= limit and (contender != "pml" or world_size() == 1):
            yield (table := list(_against_floor(case, contender, centers, repeats, device)))
            results += table
        elif rank() == 0:
            say(f"{contender} is skipped at {case}: it needs more memory, or one process.")
    if plot and results and rank() == 0:
        save_plot(results, plot)


def _against_floor(
    case: Case, contender: str, kinds: Sequence[str], repeats: int, device: torch.device
) -> Iterator[Row]:
    """One contender, in turns with the floor. `kinds` of centres: "random", then "trained"."""
    shard = balanced_shard(case.classes, world_size(), rank())
    sampled = max(1, round(case.sample_rate * len(shard)))
    floor = Floor(sampled, case.batch_size, case.width, device)
    # A small head loads the libraries and kernels, whose code is not the head's memory.
    small = Case(4096 * world_size(), case.sample_rate, 8 * world_size(), case.width)
    _stepping(small, "random", *_build(small, contender, device))()
    memory = PeakMemory(device)
    head, optimizer, centers = _build(case, contender, device)
    for kind in kinds:
        if kind == "trained":
            # About 25 directions carry the variance, so cosines spread widely and peak sharply.
            centers *= 0.92 ** torch.arange(case.width, device=device) + 0.01
        step = _stepping(case, kind, head, optimizer, centers)
        times = interleaved({"floor": floor, "head": step}, repeats, device)
        floors = [seconds * floor.correction for seconds in times["floor"]]
        yield {
            "case": str(case),
            "contender": contender,
            "centers": kind,
            "milliseconds": median_milliseconds(times["head"]),
            "floor_milliseconds": median_milliseconds(floors),
            "time_ratio": median_ratio(times["head"], floors),
            "peak_mib": memory.bytes() / 2**20,
            # To this rank's centres and fp32 momentum.
            "memory_ratio": memory.bytes() / (8 * len(shard) * case.width),
        }


def measure_growth(
    classes: Sequence[int], sampled: int, repeats: int, device: torch.device
) -> Iterator[list[Row]]:
    """Heads of several sizes that all sample as many classes, in turns."""
    if not 1 <= sampled <= min(classes):
        raise InputError("--sampled must be from 1 to the smallest of --classes.")
    cases = [Case(count, sampled / count, 128 * world_size(), 512) for count in classes]
    steps = {str(case): _stepping(case, "random", *_build(case, "sgd", device)) for case in cases}
    times = interleaved(steps, repeats, device)
    yield [
        {
            "case": case,
            "milliseconds": median_milliseconds(seconds),
            "time_ratio": median_ratio(seconds, times[str(cases[0])]),
        }
        for case, seconds in times.items()
    ]


def _stepping(
    case: Case, kind: str, head: nn.Module, optimizer: torch.optim.Optimizer, centers: Tensor
) -> Callable[[], None]:
    batches = cycle([_batch(case, centers, kind, seed) for seed in range(4)])
    sizes = [case.batch_size // world_size()] * world_size()
    options = {"batch_sizes": sizes} if isinstance(head, PartialFC) else {}

    def step() -> None:
        embeddings, labels = next(batches)
        head(embeddings.clone().requires_grad_(), labels, **options).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _build(
    case: Case, contender: str, device: torch.device
) -> tuple[nn.Module, torch.optim.Optimizer, Tensor]:
    """The head, its optimizer, and a view of its centres as rows."""
    if contender in ("dense", "pml"):
        shard = balanced_shard(case.classes, world_size(), rank())
        centers = initial_centers(shard, case.width, 0.01, 0, device)
        other: nn.Module = DensePartialFC(centers, shard, case.sample_rate)
        if contender == "pml":
            other = metric_learning_arcface(centers)
            centers = other.get_parameter("W").data.T
        return other, torch.optim.SGD(other.parameters(), _LR, 0.9, weight_decay=5e-4), centers
    head = PartialFC(
        case.width,
        case.classes,
        sample_rate=case.sample_rate,
        device=device,
        product_dtype=torch.float16 if device.type == "cuda" else None,
        fused=contender != "plain",
    )
    state_dtype = torch.bfloat16 if contender == "sgd-bf16" else None
    optimizer = (CenterLamb if contender == "lamb" else CenterSGD)(
        head, _LR, state_dtype=state_dtype
    )
    for state in optimizer.row_state.values():
        state.zero_()  # As late in a run, when every page has been touched.
    return head, optimizer, head.centers


def _batch(case: Case, centers: Tensor, kind: str, seed: int) -> tuple[Tensor, Tensor]:
    """This rank's share. Beside trained centres, an embedding has a cosine of 0.9 to its class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(case.classes, (case.batch_size,), generator=generator).to(centers.device)
    embeddings = torch.randn(case.batch_size, case.width, generator=generator).to(centers.device)
    if kind == "trained":
        local = labels - balanced_shard(case.classes, world_size(), rank()).start
        owned = (local >= 0) & (local < len(centers))
        targets = all_reduce(centers[local * owned] * owned[:, None])
        embeddings = functional.normalize(targets) + 0.48 * functional.normalize(embeddings)
    return embeddings.chunk(world_size())[rank()], labels.chunk(world_size())[rank()]


def save_plot(results: Sequence[Row], path: Path) -> None:
    """A bar for each contender and case, at its worse kind of centres."""
    cases = list(dict.fromkeys(result["case"] for result in results))
    contenders = list(dict.fromkeys(result["contender"] for result in results))
    figure = Figure(figsize=(10, 1.2 + 0.25 * len(cases) * len(contenders)), layout="constrained")
    panels = {"time_ratio": "time / floor", "memory_ratio": "peak memory / (centres + momentum)"}
    height = 0.85 / len(contenders)
    for axes, (field, title) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        for number, contender in enumerate(contenders):
            worst: dict[float, float] = {}
            for result in (result for result in results if result["contender"] == contender):
                place = cases.index(result["case"]) + (number + 0.5) * height - 0.425
                worst[place] = max(worst.get(place, 0), result[field])
            bars = axes.barh(list(worst), list(worst.values()), height, label=contender)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(xlabel=title, xmargin=0.1, ylim=(len(cases) - 0.5, -0.5))
        axes.set_yticks(range(len(cases)), [case.replace(", ", "\n", 1) for case in cases])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(path, dpi=90)
