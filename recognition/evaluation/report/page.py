"""One self-contained HTML page, from page.html. It holds no script and loads nothing."""

import base64
import io
from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from recognition.data import ImageSet, PairSet
from recognition.evaluation.metrics.outcome import Outcome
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
    faces: bool = True,
) -> str:
    """The first three are by set (`outcomes` then by model), and `curves` by model."""
    loader = PackageLoader(__package__, ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.filters["inline"] = _data_address
    page = templates.get_template("page.html").render(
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
    # A file name that is not valid Unicode must not stop the page from being written.
    return page.encode(errors="replace").decode()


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
    for model, own in outcomes.items():
        for title, pairs in zip(
            titles, hardest_pairs(own.scores, own.same, _HARDEST_PAIRS), strict=True
        ):
            faces = ([_named(pair_set.images, i) for i in pair_set.pairs[pair]] for pair in pairs)
            yield f"{model}: {title}", list(zip(pairs + 1, own.scores[pairs], faces, strict=True))


def _named(images: ImageSet, index: int) -> _Captioned:
    name = images.image_name(int(index))
    return f"image {name}" if name.isdecimal() else name, face(images, index)


def _data_address(picture: Image.Image, kind: str = "png") -> str:
    encoded = io.BytesIO()
    picture.save(encoded, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
