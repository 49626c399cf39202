"""`recognition evaluate` and `runs`."""

import argparse
import csv
import io
import json
import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recognition.aliases import as_named
from recognition.cli.options import (
    list_options,
    on_all_ranks,
    open_finder,
    running,
)
from recognition.cli.outputs import check_outputs
from recognition.config import flattened
from recognition.data.text.paths import spreadsheet_text
from recognition.distributed import failing_together, rank
from recognition.errors import InputError, check_choice
from recognition.evaluation.report.comparison import tables, verdicts
from recognition.evaluation.report.page import report_page
from recognition.evaluation.report.paper import as_latex, as_markdown, paper_rows
from recognition.evaluation.report.plots import runs_picture
from recognition.files import atomic_path
from recognition.models.remote import model_path
from recognition.outputs import write_report
from recognition.runs.migration import migrated
from recognition.runs.results import (
    differing_keys,
    find_runs,
    read_run,
    results,
    short_names,
    training_curves,
)
from recognition.tasks.evaluating import Evaluation, Request
from recognition.terminal import PrintableFormatter, ResultTable, print_table, printable, say

_MARKUPS = {".md": as_markdown, ".tex": as_latex}
_MOST_SETTINGS_SHOWN = 8  # More would push the results off the screen.
_UNALIGNED = "Some images seem not to be aligned, which costs accuracy. --detect aligns them."


def evaluate(arguments: argparse.Namespace) -> None:
    if arguments.table:
        suffix = arguments.table.suffix.lower()
        check_choice("The ending of --table", suffix, [*_MARKUPS, ".csv"])
    with on_all_ranks(arguments), _keeping_warnings() as warnings:
        with failing_together():
            request = Request(
                models=[arguments.model, *arguments.compare],
                sets=arguments.sets,
                all_pairs=arguments.all_pairs,
                one_to_many=arguments.one_to_many,
                gallery=arguments.gallery,
                probes=arguments.probes,
                gallery_model=arguments.gallery_model,
                lists=list_options(arguments),
            )
            finder = open_finder(arguments)
        evaluation, comparisons = Evaluation(request, running(arguments), finder), {}
        for name, figures in evaluation.figures():
            comparisons[name] = figures
            _print_comparison(name, figures)
        is_first = rank() == 0
    if is_first and arguments.json:
        write_report(arguments.json, json.dumps(comparisons, indent=2) + "\n")
    if is_first and arguments.table:
        _write_table(arguments.table, paper_rows(comparisons))
        say(f"Wrote {arguments.table}")
    if is_first and arguments.report:
        curves = {
            name: training_curves(model_path(path)) for name, path in evaluation.paths.items()
        }
        if not arguments.faces:
            count = f"The command printed {len(warnings)} warning(s), which may name people."
            warnings = [count] if warnings else []
            if evaluation.seems_unaligned:
                warnings.insert(0, _UNALIGNED)
        page = report_page(
            evaluation.sets,
            evaluation.outcomes,
            comparisons,
            curves,
            faces=arguments.faces,
            warnings=warnings,
        )
        write_report(arguments.report, page)
        say(f"Wrote {arguments.report}")


@contextmanager
def _keeping_warnings() -> Iterator[list[str]]:
    warnings: list[str] = []

    class Keeper(logging.StreamHandler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                warnings.append(record.getMessage())
            super().emit(record)  # With a handler of ours, Python's own would print nothing.

    package, keeper = logging.getLogger("recognition"), Keeper()
    keeper.setFormatter(PrintableFormatter())
    package.addHandler(keeper)
    try:
        yield warnings
    finally:
        package.removeHandler(keeper)


def _print_comparison(name: str, comparison: dict[str, Any]) -> None:
    print(textwrap.fill(printable(f"{name}: {comparison['protocol']}"), 100))
    for table in tables(comparison):
        print_table(table)
    for sentence in verdicts(name, comparison):
        say(sentence)
    print(flush=True)


def list_runs(arguments: argparse.Namespace) -> None:
    for path, suffix in ((arguments.csv, ".csv"), (arguments.plot, ".png")):
        if path is not None and path.suffix.lower() != suffix:
            raise InputError(f"{path} must end in {suffix}.")
    check_outputs(arguments)
    runs = [read_run(path) for path in find_runs(map(model_path, arguments.folders))]
    names, settings = short_names(runs), [migrated(flattened(run.settings)) for run in runs]
    differences = {
        key: [_as_override(run[key]) if key in run else None for run in settings]
        for key in differing_keys(settings)
    }
    shown = differences if len(differences) <= _MOST_SETTINGS_SHOWN else {}
    columns = {"run": names, **shown, **results(runs, every_figure=False)}
    rows = [[_shown(cell) for cell in row] for row in zip(*columns.values(), strict=True)]
    title = f"{len(runs):,} run(s). `step` and `train/loss` are the last that were logged"
    if "best_step" in columns:
        title += ". The scores are those of `best_step`"
    print_table(ResultTable(title, list(columns), rows))
    if differences and not shown:
        say(f"The runs differ in {len(differences)} settings. `--csv runs.csv` lists them all.")
    if arguments.csv:
        paths = [as_named(run.path) for run in runs]
        figures = results(runs, every_figure=True)
        columns = {"run": paths, **differences, **figures}
        _write_table(arguments.csv, [list(columns), *zip(*columns.values(), strict=True)])
        say(f"Wrote {arguments.csv}")
    if arguments.plot:
        curves = {name: training_curves(run.path) for name, run in zip(names, runs, strict=True)}
        if not any(curves.values()):
            raise InputError("--plot: no run has logged a step yet. Try again later.")
        with atomic_path(arguments.plot) as partial:
            runs_picture(curves).save(partial, "PNG")
        say(f"Wrote {arguments.plot}")


def _as_override(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def _shown(cell: Any) -> str:
    return "-" if cell is None else f"{cell:.4f}" if isinstance(cell, float) else str(cell)


def _write_table(path: Path, rows: list[Any]) -> None:
    if markup := _MARKUPS.get(path.suffix.lower()):
        return write_report(path, markup(rows))
    cells = ([spreadsheet_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    csv.writer(text := io.StringIO()).writerows(cells)
    write_report(path, text.getvalue())
