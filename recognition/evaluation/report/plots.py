"""Plots and pictures as Pillow images. They need no display and leave pyplot's state alone."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from recognition.data import ImageSet, PairSet
from recognition.evaluation.metrics.roc import Roc
from recognition.evaluation.metrics.verification import VerificationMetrics
from recognition.evaluation.protocols.pair_verification import hardest_pairs

FACE_SIZE = 112
_LONGEST_LABEL = 36


def verification_plots(metrics: VerificationMetrics) -> dict[str, Image.Image]:
    """The ROC and the histogram of scores. Neither shows a face."""
    return {
        "roc": roc_plot({"": metrics.roc}),
        "scores": score_histogram(metrics.roc, metrics.threshold),
    }


def roc_plot(
    rocs: Mapping[str, Roc], rates: tuple[str, str] = ("False accept rate", "True accept rate")
) -> Image.Image:
    """Curves by name, from the lowest rate that the set can measure."""
    axes = _new_axes(*rates)
    for roc in rocs.values():
        fars = np.geomspace(min(0.5, 1 / roc.impostor_count), 1, 500, endpoint=False)
        axes.semilogx(fars, [roc.tar_at(far) for far in fars], drawstyle="steps-post")
    axes.margins(x=0)
    axes.tick_params(which="minor", labelbottom=False)  # Over a short range they would overprint.
    return _render(axes, axes.lines, list(rocs))


def score_histogram(roc: Roc, threshold: float | None = None) -> Image.Image:
    axes = _new_axes("Cosine", "Share of its kind")
    # Identification scores a probe whose best match is wrong below any cosine.
    ends = np.clip([*roc.genuine[[0, -1]], *roc.impostor[[0, -1]]], -1, 1)
    edges = np.linspace(ends.min() - 0.01, ends.max() + 0.01, 61)
    handles, labels = [], []
    for label, scores, repeats, count in (
        ("Same person", roc.genuine, None, len(roc.genuine)),
        ("Different people", roc.impostor, roc.impostor_repeats, roc.impostor_count),
    ):
        shares = np.histogram(scores, edges, weights=repeats)[0] / count
        handles.append(axes.stairs(shares, edges, fill=True, alpha=0.55))
        labels.append(f"{label} ({count:,})")
    if threshold is not None:
        handles.append(axes.axvline(threshold, color="black", linestyle="--", linewidth=1))
        labels.append(f"Threshold {threshold:.3f}")
    axes.set_ylim(top=1.3 * axes.get_ylim()[1])  # Room for the legend.
    return _render(axes, handles, labels)


def curve_plot(
    quantity: str, curves: Mapping[str, Sequence[tuple[float, float]]], models: Sequence[str]
) -> Image.Image:
    """(step, value) points by model. A model's place among all `models` gives its colour."""
    axes = _new_axes("Step", quantity)
    for model, points in curves.items():
        marker = "." if len(points) < 40 else None
        axes.plot(*zip(*points, strict=True), marker=marker, color=f"C{models.index(model)}")
    return _render(axes, axes.lines, list(curves))


def rejects_plot(curves: Mapping[str, Sequence[Sequence[float]]]) -> Image.Image:
    """(share set aside, false reject rate) points by model."""
    axes = _new_axes("Faces set aside, the lowest quality first (%)", "False rejects (%)")
    for points in curves.values():
        axes.plot(*(100 * np.transpose(points)))
    axes.set_ylim(bottom=0)
    return _render(axes, axes.lines, list(curves))


def runs_picture(runs: Mapping[str, Mapping[str, Sequence[tuple[float, float]]]]) -> Image.Image:
    """From (step, value) points by run and quantity: a panel a quantity, and a line a run."""
    from matplotlib.figure import Figure

    quantities = list(dict.fromkeys(key for curves in runs.values() for key in curves))
    columns = min(3, len(quantities))
    rows = math.ceil(len(quantities) / columns)
    size = max(8, 4.2 * columns), 3 * rows + 0.22 * math.ceil(len(runs) / 2)
    figure, lines = Figure(figsize=size, dpi=110, layout="constrained"), {}
    for place, quantity in enumerate(quantities, start=1):
        axes = _styled(figure.add_subplot(rows, columns, place), "Step", quantity)
        for number, (name, curves) in enumerate(runs.items()):
            if points := curves.get(quantity):
                (lines[name],) = axes.plot(
                    *zip(*points, strict=True),
                    marker="." if len(points) < 40 else None,
                    color=f"C{number}",
                    linestyle=("-", "--", ":", "-.")[number // 10 % 4],
                )
    labels = ["-"] * len(lines)
    legend = figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=2)
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set_text(_as_text(name, longest=20 * max(2, columns)))
    return _drawn(figure)


def face(images: ImageSet, index: int) -> Image.Image:
    return Image.fromarray(images.image(int(index), FACE_SIZE).permute(1, 2, 0).numpy())


def hardest_pairs_picture(
    pair_set: PairSet, metrics: VerificationMetrics, count: int = 6
) -> Image.Image:
    """Faces: a row of the lowest-scoring genuine pairs, and one of the highest impostors."""
    gap, line = 10, 22
    width, height = 2 * FACE_SIZE + gap, FACE_SIZE + 2 * line + gap
    picture = Image.new("RGB", (count * width + gap, 2 * height + gap), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    titles = ("Same person, lowest cosines", "Different people, highest cosines")
    for row, pairs in enumerate(hardest_pairs(metrics.scores, metrics.same, count)):
        top = gap + row * height
        draw.text((gap, top), titles[row], "black", font)
        for column, pair in enumerate(pairs):
            left = gap + column * width
            for side, index in enumerate(pair_set.pairs[pair]):
                picture.paste(face(pair_set.images, index), (left + side * FACE_SIZE, top + line))
            caption = f"pair {pair + 1}: {metrics.scores[pair]:.3f}"
            draw.text((left, top + line + FACE_SIZE + 2), caption, "black", font)
    return picture


def _as_text(label: str, longest: int = _LONGEST_LABEL) -> str:
    """A user's name, shortened, and with no "$" that matplotlib would read as a formula."""
    if len(label) > longest:
        label = "…" + label[1 - longest :]
    return label.replace("$", r"\$")


def _new_axes(x_label: str, y_label: str) -> Any:
    from matplotlib.figure import Figure  # Slow to import, and most commands draw nothing.

    figure = Figure(figsize=(5, 3.4), dpi=130, layout="constrained")
    return _styled(figure.add_subplot(), x_label, y_label)


def _styled(axes: Any, x_label: str, y_label: str) -> Any:
    axes.set(xlabel=x_label, ylabel=_as_text(y_label), axisbelow=True)
    axes.grid(alpha=0.3)
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _render(axes: Any, handles: Sequence[Any], labels: Sequence[str]) -> Image.Image:
    if any(labels):
        # Set afterwards, because a legend leaves out a label that starts with "_".
        legend = axes.legend(list(handles), ["-"] * len(labels), fontsize="small")
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(_as_text(label))
    return _drawn(axes.figure)


def _drawn(figure: Any) -> Image.Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
