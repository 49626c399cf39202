"""Self-contained HTML pages, and the report among them, which holds no script.

What a template is given is escaped, and so stays text.
"""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from recognition.data import ImageSet, PairSet
from recognition.evaluation.metrics.outcome import Outcome
from recognition.evaluation.protocols.pair_verification import PairVerification, hardest_pairs
from recognition.evaluation.protocols.sets import EvaluationSet
from recognition.evaluation.report.comparison import tables
from recognition.evaluation.report.plots import curve_plot, face, roc_plot, score_histogram
from recognition.runs.results import Curve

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
        "evaluation/report/page.html",
        warnings=warnings,
        models=list(curves),
        comparisons=comparisons,
        tables=tables,
        plots={name: _set_plots(outcomes[name]) for name in sets},
        training=list(_training_plots(curves)),
        hardest={
            name: _hardest(scored.pair_set, outcomes[name])
            for name, scored in sets.items()
            if faces and isinstance(scored, PairVerification)
        },
    )


def _training_plots(curves: Mapping[str, Mapping[str, Curve]]) -> Iterator[_Captioned]:
    for key in dict.fromkeys(key for run in curves.values() for key in run):
        lines = {model: run[key] for model, run in curves.items() if key in run}
        yield key, curve_plot(key.rpartition("/")[2], lines, list(curves))


def _set_plots(outcomes: Mapping[str, Outcome]) -> Iterator[_Captioned]:
    rocs = {model: outcome.roc for model, outcome in outcomes.items()}
    if not any("rank_1" in outcome.figures for outcome in outcomes.values()):
        yield "ROC", roc_plot(rocs)
        for model, outcome in outcomes.items():
            yield (
                f"Scores of {model}",
                score_histogram(outcome.roc, outcome.thresholds.get("accuracy")),
            )
    elif all(len(roc.impostor) for roc in rocs.values()):
        yield "Open-set identification", roc_plot(rocs, ("FPIR", "TPIR"))


def _hardest(pair_set: PairSet, outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, list[Any]]]:
    """Titled rows of (pair's number, cosine, both faces)."""
    titles = ("same person, lowest cosines", "different people, highest cosines")
    (scored,) = np.nonzero((pair_set.pairs >= 0).all(axis=1))
    for model, outcome in outcomes.items():
        hardest = hardest_pairs(outcome.scores[scored], outcome.same[scored], _HARDEST_PAIRS)
        for title, pairs in zip(titles, (scored[places] for places in hardest), strict=True):
            faces = ([_named(pair_set.images, i) for i in pair_set.pairs[pair]] for pair in pairs)
            yield (
                f"{model}: {title}",
                list(zip(pairs + 1, outcome.scores[pairs], faces, strict=True)),
            )


def _named(images: ImageSet, index: int) -> _Captioned:
    name = images.origin(int(index))
    return f"image {name}" if name.isdecimal() else name, face(images, index)


def render_page(template: str, **values: object) -> str:
    """`template` is a path within `recognition`."""
    loader = PackageLoader("recognition", ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.filters["inline"] = _data_address
    # A file name that is not valid Unicode must not stop the page from being written.
    return templates.get_template(template).render(values).encode(errors="replace").decode()


def _data_address(picture: Image.Image, kind: str = "png") -> str:
    encoded = io.BytesIO()
    picture.save(encoded, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
