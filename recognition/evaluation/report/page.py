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
from recognition.evaluation.metrics.outcome import REJECTS_KEY, Outcome
from recognition.evaluation.metrics.roc import rate_label
from recognition.evaluation.protocols.all_pairs import AllPairs
from recognition.evaluation.protocols.pair_verification import PairVerification, hardest_pairs
from recognition.evaluation.protocols.sets import EvaluationSet
from recognition.evaluation.report.comparison import tables, verdicts
from recognition.evaluation.report.plots import (
    curve_plot,
    face,
    rejects_plot,
    roc_plot,
    score_histogram,
)
from recognition.runs.results import Curve

_HARDEST_PAIRS = _SUSPECTS = 8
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
        faces=faces,
        models=list(curves),
        comparisons=comparisons,
        tables=tables,
        verdicts=[text for name in sets for text in verdicts(name, comparisons[name])],
        suspects={name: _suspects(sets[name], outcomes[name], faces) for name in sets},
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
        if lines := {model: run[key] for model, run in curves.items() if len(run.get(key, ())) > 1}:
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
        rejects = {model: found.details.get(REJECTS_KEY, {}) for model, found in outcomes.items()}
        if all(len(found.get("rates", ())) > 1 for found in rejects.values()):
            far = rate_label(next(iter(rejects.values()))["far"])
            rates = {model: found["rates"] for model, found in rejects.items()}
            yield f"Rejects by quality, at a FAR of {far} on the whole set", rejects_plot(rates)
    elif all(len(roc.impostor) for roc in rocs.values()):
        yield "Open-set identification", roc_plot(rocs, ("FPIR", "TPIR"))


def _suspects(
    scored: EvaluationSet, outcomes: Mapping[str, Outcome], faces: bool
) -> dict[str, Any] | None:
    """The people who are in most of the first model's false accepts, and whom each is taken for."""
    model, outcome = next(iter(outcomes.items()))
    if not isinstance(scored, PairVerification | AllPairs) or not (people := outcome.people):
        return None
    threshold = outcome.roc.threshold_at(outcome.usual_far)
    if isinstance(scored, AllPairs):
        assert outcome.samples is not None
        images, sample = scored.images, outcome.samples[1]
        is_accepted = sample.scores > threshold
        sides, counts = sample.people[:, is_accepted], sample.counts[is_accepted]
        owners = people.of_item[getattr(images, "kept", slice(None))]
    elif people.resampled == "pairs":  # Nobody comes twice.
        return None
    else:
        (accepted,) = np.nonzero(~outcome.same & (outcome.scores > threshold))
        images, sides, counts = scored.pair_set.images, people.of(accepted), np.ones(len(accepted))
        pairs, owners = scored.pair_set.pairs, np.full(len(images), -1)
        owners[pairs[pairs >= 0]] = people.of(np.arange(len(pairs))).T[pairs >= 0]

    def shown(person: int) -> tuple[str, Image.Image | None]:
        found = np.flatnonzero(owners == person)
        return _named(images, found[0]) if faces and len(found) else (f"person {person + 1}", None)

    totals, rows = np.bincount(sides.ravel(), np.tile(counts, 2)), []
    for person in np.argsort(-totals, kind="stable")[: min(_SUSPECTS, np.count_nonzero(totals))]:
        others = np.bincount(sides[::-1][sides == person], np.stack([counts] * 2)[sides == person])
        rows.append((shown(person), int(totals[person]), shown(int(others.argmax()))))
    far, total = rate_label(outcome.usual_far), int(counts.sum())
    return {"model": model, "far": far, "total": total, "rows": rows} if rows else None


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
