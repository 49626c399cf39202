"""The table of a paper: a row for each model, and the sets' usual figures in percent."""

import re
import statistics
from collections.abc import Mapping
from typing import Any

from recognition.evaluation.report.comparison import label
from recognition.runs.results import MARK, SEEN_KEY
from recognition.terminal import printable

_USUAL = ("tar_at_nearest_far_1e-5", "tar_at_nearest_far_1e-4", "rank_1", "rank_5")
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # After \\ they would be its arguments.
}


def paper_rows(comparisons: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """The header comes first. `comparisons` has the result of `compare` for each set."""
    rows = []
    for model in next(iter(comparisons.values()))["models"]:
        sets = {name: found["models"][model] for name, found in comparisons.items()}
        pair_sets = {
            name: found["accuracy"]
            for name, found in sets.items()
            if found.get("accuracy") is not None
        }
        cells = _with_mean(pair_sets, "")
        for name, found in sets.items():
            cells += _with_mean(found.get("group_accuracies", {}), f"{name} ")
            keys = [key for key in (*_USUAL, "tpir_at_fpir_1e-2") if found.get(key) is not None]
            keys = keys or [key for key in ("tar_at_far_1e-4", "auc") if found.get(key) is not None]
            cells += [(f"{name} {label(key)}", found[key]) for key in keys if name not in pair_sets]
        seen = ", ".join(name for name, found in sets.items() if found[SEEN_KEY])
        title = f"{model} ({MARK}: {seen})" if seen else model
        rows.append([title, *(f"{100 * value:.2f}" for _, value in cells)])
    return [["Model", *(title for title, _ in cells)], *rows]


def _with_mean(accuracies: Mapping[str, float], prefix: str) -> list[tuple[str, float]]:
    cells, values = list(accuracies.items()), list(accuracies.values())
    if len(values) > 1:  # The papers on RFW give the sample deviation.
        cells += [("Mean", statistics.fmean(values)), ("Deviation", statistics.stdev(values))]
    return [(prefix + title, value) for title, value in cells]


def as_markdown(rows: list[list[str]]) -> str:
    texts = [
        [re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(cell)) for cell in row] for row in rows
    ]
    texts.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    return "".join(f"| {' | '.join(row)} |\n" for row in texts)


def as_latex(rows: list[list[str]]) -> str:
    escapes = str.maketrans(_LATEX)
    header, *body = (
        " & ".join(printable(cell).translate(escapes) for cell in row) + r" \\" for row in rows
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, header, r"\hline", *body, r"\end{tabular}", ""])
