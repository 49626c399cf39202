"""One self-contained HTML page, from page.html. It holds no script and loads nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from recognition.data import ImageSet, PairSet
from recognition.evaluation.metrics.outcome import Outcome
from recognition.evaluation.pages import render_page
from recognition.evaluation.protocols.identification import Identification
from recognition.evaluation.protocols.pair_verification import PairVerification, hardest_pairs
from recognition.evaluation.protocols.sets import EvaluationSet
from recognition.evaluation.report.comparison import tables
from recognition.evaluation.report.history import Curve
from recognition.evaluation.report.plots import curve_plot, face, roc_plot, score_histogram

_HARDEST_PAIRS = 8
_Captioned = tuple[str, Image.Image]


def report_page(
    sets: Mapping[str, EvaluationSet],
    outcomes: Mapping[str, Mapping[str, Outcome]],
    comparisons: Mapping[str, Mapping[str, Any]],
    curves: Mapping[str, Mapping[str, Curve]],
    *,
    faces: bool = False,
    warnings: Sequence[str] = (),
) -> str:
    """The first three are by set (`outcomes` then by model), and `curves` by model."""
    return render_page(
        "report/page.html",
        warnings=warnings,
        models=list(curves),
        comparisons=comparisons,
        tables=tables,
        plots={name: _set_plots(own, outcomes[name]) for name, own in sets.items()},
        training=list(_training_plots(curves)),
        hardest={
            name: _hardest(own.pair_set, outcomes[name])
            for name, own in sets.items()
            if faces and isinstance(own, PairVerification)
        },
    )


def _training_plots(curves: Mapping[str, Mapping[str, Curve]]) -> Iterator[_Captioned]:
    for key in dict.fromkeys(key for run in curves.values() for key in run):
        lines = {model: run[key] for model, run in curves.items() if key in run}
        yield key, curve_plot(key.rpartition("/")[2], lines, list(curves))


def _set_plots(scored: EvaluationSet, outcomes: Mapping[str, Outcome]) -> Iterator[_Captioned]:
    rocs = {model: outcome.roc for model, outcome in outcomes.items()}
    if not isinstance(scored, Identification):
        yield "ROC", roc_plot(rocs)
        for model, own in outcomes.items():
            yield f"Scores of {model}", score_histogram(own.roc, own.thresholds.get("accuracy"))
    elif all(len(roc.impostor) for roc in rocs.values()):
        yield "Open-set identification", roc_plot(rocs, ("FPIR", "TPIR"))


def _hardest(pair_set: PairSet, outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, list[Any]]]:
    """Titled rows of (pair's number, cosine, both faces)."""
    titles = ("same person, lowest cosines", "different people, highest cosines")
    (scored,) = np.nonzero((pair_set.pairs >= 0).all(axis=1))
    for model, own in outcomes.items():
        hardest = hardest_pairs(own.scores[scored], own.same[scored], _HARDEST_PAIRS)
        for title, pairs in zip(titles, (scored[places] for places in hardest), strict=True):
            faces = ([_named(pair_set.images, i) for i in pair_set.pairs[pair]] for pair in pairs)
            yield f"{model}: {title}", list(zip(pairs + 1, own.scores[pairs], faces, strict=True))


def _named(images: ImageSet, index: int) -> _Captioned:
    name = images.origin(int(index))
    return f"image {name}" if name.isdecimal() else name, face(images, index)
