"""`recognition runs`."""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

from recognition.cli.options import add_command, user_path
from recognition.cli.outputs import FILE, check_outputs
from recognition.errors import InputError
from recognition.files import atomic_path
from recognition.printing import ResultTable, print_table, say


def register(commands: Any) -> None:
    summary = "list training runs, with the settings that differ beside the results"
    add = add_command(commands, "runs", run_runs, summary, csv=".csv", plot=FILE)
    add(
        "folders", type=user_path, nargs="+", metavar="FOLDER", help="a run, or a folder above runs"
    )
    add("--csv", type=user_path, metavar="FILE.csv", help="the table, with every figure")
    add("--plot", type=user_path, metavar="FILE.png", help="the runs' curves, in one picture")


def run_runs(arguments: argparse.Namespace) -> None:
    from recognition.config import KEYS_ADDED_LATER, flattened
    from recognition.evaluation.report import runs as report
    from recognition.evaluation.report.history import training_curves
    from recognition.evaluation.report.plots import runs_picture

    for path, suffix in ((arguments.csv, ".csv"), (arguments.plot, ".png")):
        if path is not None and path.suffix.lower() != suffix:
            raise InputError(f"{path} must end in {suffix}.")
    check_outputs(arguments)
    runs = [report.read_run(path) for path in report.find_runs(arguments.folders)]
    names, settings = report.short_names(runs), [flattened(run.settings) for run in runs]
    for own in settings:
        own.update({key: old for key, old in KEYS_ADDED_LATER.items() if key not in own})
    differences = {
        key: [_as_override(own[key]) if key in own else None for own in settings]
        for key in report.differing_keys(settings)
    }
    columns = {"run": names, **differences, **report.results(runs, every_figure=False)}
    rows = [[_shown(cell) for cell in row] for row in zip(*columns.values(), strict=True)]
    print_table(ResultTable(f"{len(runs):,} run(s), each at its best step", list(columns), rows))
    if arguments.csv:
        paths = [str(run.path) for run in runs]
        figures = report.results(runs, every_figure=True)
        _write_csv(arguments.csv, {"run": paths, **differences, **figures})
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


def _write_csv(path: Path, columns: dict[str, list[Any]]) -> None:
    from recognition.data.text.fields import spreadsheet_text

    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(
            [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row]
            for row in (columns, *zip(*columns.values(), strict=True))
        )
