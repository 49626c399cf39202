"""One self-contained HTML page. It holds no script and loads nothing."""

import base64
import io
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from PIL import Image

from recognition.data import PairSet
from recognition.evaluation.metrics.outcome import Benchmark, Outcome
from recognition.evaluation.metrics.verification import VerificationMetrics
from recognition.evaluation.protocols.identification import IdentificationBenchmark
from recognition.evaluation.protocols.pair_verification import PairBenchmark, hardest_pairs
from recognition.evaluation.report.comparison import Table, tables
from recognition.evaluation.report.history import Curve
from recognition.evaluation.report.plots import curve_plot, face, roc_plot, score_histogram

_HARDEST_PAIRS = 8
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: white;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { border-bottom: 2px solid #d5dae2; margin-top: 2.5rem; }
p, figcaption { color: #4a5568; }
.table { overflow-x: auto; margin: 1.2rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
caption { text-align: left; font-weight: 600; white-space: nowrap; padding-bottom: .3rem; }
th, td { text-align: left; padding: .25rem 1.6rem .25rem 0; border-bottom: 1px solid #e4e8ee; }
td { white-space: nowrap; }
.plots, .pairs { display: grid; gap: 1rem; }
.plots { grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)); }
.pairs { grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)); }
figure { margin: 0; min-width: 0; }
figcaption { font-size: 13px; }
.plots img { width: 100%; }
</style>"""


def report_page(
    benchmarks: Mapping[str, Benchmark],
    outcomes: Mapping[str, Mapping[str, Outcome]],
    comparisons: Mapping[str, Mapping[str, Any]],
    curves: Mapping[str, Mapping[str, Curve]],
    *,
    faces: bool = True,
) -> str:
    """The first three are by set (`outcomes` then by model), and `curves` by model."""
    title = escape(f"Evaluation of {', '.join(curves)}")
    parts = [_HEAD, f"<title>{title}</title>", f"<h1>{title}</h1>"]
    for name, benchmark in benchmarks.items():
        parts.append(f"<h2>{escape(name)}</h2><p>{escape(comparisons[name]['protocol'])}</p>")
        parts += map(_table, tables(comparisons[name]))
        parts += ['<div class="plots">', *_set_plots(benchmark, outcomes[name]), "</div>"]
    parts += _training(curves)
    for name, benchmark in benchmarks.items():
        if faces and isinstance(benchmark, PairBenchmark):
            parts.append(f"<h2>Hardest pairs of {escape(name)}</h2>")
            for model, outcome in outcomes[name].items():
                assert outcome.pair_metrics is not None
                parts += _hardest(model, benchmark.pair_set, outcome.pair_metrics)
    # A file name that is not valid Unicode must not stop the page from being written.
    return "\n".join([*parts, "</html>\n"]).encode(errors="replace").decode()


def _training(curves: Mapping[str, Mapping[str, Curve]]) -> Iterator[str]:
    if keys := dict.fromkeys(key for run in curves.values() for key in run):
        yield '<h2>Training</h2><div class="plots">'
        for key in keys:
            lines = {model: run[key] for model, run in curves.items() if key in run}
            yield _plot(curve_plot(key.rpartition("/")[2], lines, list(curves)), key)
        yield "</div>"


def _set_plots(benchmark: Benchmark, outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    rocs = {model: outcome.roc for model, outcome in outcomes.items()}
    if isinstance(benchmark, IdentificationBenchmark):
        if all(len(roc.impostor) for roc in rocs.values()):
            yield _plot(roc_plot(rocs, ("FPIR", "TPIR")), "Open-set identification")
        return
    yield _plot(roc_plot(rocs), "ROC")
    for model, outcome in outcomes.items():
        histogram = score_histogram(outcome.roc, outcome.thresholds.get("accuracy"))
        yield _plot(histogram, f"Scores of {model}")


def _hardest(model: str, pair_set: PairSet, metrics: VerificationMetrics) -> Iterator[str]:
    titles = ("same person, lowest cosines", "different people, highest cosines")
    for title, pairs in zip(titles, hardest_pairs(metrics, _HARDEST_PAIRS), strict=True):
        yield f'<h3>{escape(model)}: {title}</h3><div class="pairs">'
        for pair in pairs:
            indices = pair_set.pairs[pair].tolist()
            names = {index: _image_label(pair_set, index) for index in indices}
            pictures = "".join(_image(face(pair_set.images, i), names[i], "jpeg") for i in indices)
            caption = "<br>".join(escape(names[index]) for index in indices)
            yield (
                f"<figure>{pictures}<figcaption><strong>{metrics.scores[pair]:.3f}</strong>, "
                f"pair {pair + 1}<br>{caption}</figcaption></figure>"
            )
        yield "</div>"


def _image_label(pair_set: PairSet, index: int) -> str:
    name = pair_set.images.image_name(index)
    return f"image {name}" if name.isdecimal() else name


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "\n".join([row(table.header, "th"), *(row(cells, "td") for cells in table.rows)])
    return f'<div class="table"><table><caption>{escape(table.title)}</caption>{rows}</table></div>'


def _plot(picture: Image.Image, caption: str) -> str:
    image = _image(picture, caption, "png")
    return f"<figure><figcaption>{escape(caption)}</figcaption>{image}</figure>"


def _image(picture: Image.Image, description: str, kind: str) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, kind, quality=90)
    source = f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return f'<img src="{source}" alt="{escape(description)}">'
