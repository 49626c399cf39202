"""The head benchmark as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def save_plot(results: Sequence[Any], path: Path) -> None:
    """From `HeadResult`s, a bar for each contender and case, at its worse kind of centres."""
    cases = list(dict.fromkeys(result.case for result in results))
    contenders = list(dict.fromkeys(result.contender for result in results))
    figure = Figure(figsize=(10, 1.2 + 0.25 * len(cases) * len(contenders)), layout="constrained")
    panels = {"time_ratio": "time / floor", "memory_ratio": "peak memory / (centres + momentum)"}
    height = 0.85 / len(contenders)
    for axes, (field, title) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        for number, contender in enumerate(contenders):
            worst: dict[float, float] = {}
            for result in (result for result in results if result.contender == contender):
                place = cases.index(result.case) + (number + 0.5) * height - 0.425
                worst[place] = max(worst.get(place, 0), getattr(result, field))
            bars = axes.barh(list(worst), list(worst.values()), height, label=contender)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(xlabel=title, xmargin=0.1, ylim=(len(cases) - 0.5, -0.5))
        axes.set_yticks(range(len(cases)), [case.replace(", ", "\n", 1) for case in cases])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(path, dpi=90)
