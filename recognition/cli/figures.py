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

from recognition.cli.options import (
    embedder_for,
    list_options,
    on_all_ranks,
    open_enroller,
    open_finder,
)
from recognition.cli.outputs import check_outputs
from recognition.config import flattened
from recognition.data.text.paths import spreadsheet_text
from recognition.distributed import failing_together, rank
from recognition.errors import InputError, check_choice
from recognition.evaluation.protocols.all_pairs import open_all_pairs, with_all_pairs
from recognition.evaluation.protocols.identification import open_identification
from recognition.evaluation.protocols.pair_verification import PairVerification
from recognition.evaluation.protocols.sets import (
    EvaluationSet,
    name_models,
    name_sets,
    open_evaluation_set,
)
from recognition.evaluation.report.comparison import compare, tables, verdicts
from recognition.evaluation.report.page import report_page
from recognition.evaluation.report.paper import as_latex, as_markdown, paper_rows
from recognition.evaluation.report.plots import runs_picture
from recognition.evaluation.seen import ADVICE, Lineage
from recognition.files import atomic_path
from recognition.inference.finder import warn_if_unaligned
from recognition.inference.stored import StoredFaces
from recognition.models import find_model_folder, open_model
from recognition.outputs import write_report
from recognition.runs.migration import migrated
from recognition.runs.results import (
    SEEN_KEY,
    differing_keys,
    find_runs,
    read_run,
    results,
    short_names,
    training_curves,
)
from recognition.terminal import PrintableFormatter, ResultTable, print_table, printable, say

logger = logging.getLogger(__name__)
_MARKUPS = {".md": as_markdown, ".tex": as_latex}
_UNALIGNED = "Some images seem not to be aligned, which costs accuracy. --detect aligns them."


def evaluate(arguments: argparse.Namespace) -> None:
    if arguments.table:
        suffix = arguments.table.suffix.lower()
        check_choice("The ending of --table", suffix, [*_MARKUPS, ".csv"])
    with on_all_ranks(arguments), _keeping_warnings() as warnings:
        with failing_together():
            paths = name_models([arguments.model, *arguments.compare])
            models = {path: open_model(path) for path in paths.values()}
            sets, finder = _open_sets(arguments), open_finder(arguments)
            galleries = (getattr(scored, "gallery", None) for scored in sets.values())
            stored = next((found for found in galleries if isinstance(found, StoredFaces)), None)
            aligned = [images for scored in sets.values() for images in scored.unchecked_images()]
            for path, model in models.items():
                tried = model.tried_on(aligned[0]) if aligned and not finder else model
                models[path] = tried.as_in(stored.model if stored else None)
            embedders = {key: embedder_for(models[path], arguments) for key, path in paths.items()}
            maker = open_enroller(arguments, models, stored)
            enroller = embedder_for(maker, arguments) if maker else None
        with failing_together():
            seen = _seen(paths, sets, are_aligned=not finder) if rank() == 0 else set()
        unaligned = False
        if finder:
            sets = {name: scored.with_faces(finder) for name, scored in sets.items()}
        else:
            unchecked = (images for scored in sets.values() for images in scored.unchecked_images())
            unaligned = warn_if_unaligned(unchecked)
        is_first = rank() == 0
        outcomes, comparisons = {}, {}
        for name, evaluation_set in sets.items():
            outcomes[name] = {
                title: evaluation_set.run(embedder, printable(f"{title} on {name}"), enroller)
                for title, embedder in embedders.items()
            }
            for title, outcome in outcomes[name].items():
                outcome.details[SEEN_KEY] = (title, name) in seen
                outcome.protocol += f" Mirror images: {'no' if arguments.no_flip else 'added'}."
                if enroller:
                    old = Path(arguments.gallery_model).name
                    outcome.protocol += f" The gallery, or each pair's first image, is by {old}."
            if is_first:
                comparisons[name] = compare(outcomes[name])
                _print_comparison(name, comparisons[name])
    if is_first and arguments.json:
        write_report(arguments.json, json.dumps(comparisons, indent=2) + "\n")
    if is_first and arguments.table:
        _write_table(arguments.table, paper_rows(comparisons))
        say(f"Wrote {arguments.table}")
    if is_first and arguments.report:
        curves = {name: training_curves(Path(path)) for name, path in paths.items()}
        if not arguments.faces:
            count = f"The command printed {len(warnings)} warning(s), which may name people."
            warnings = [count] if warnings else []
            if unaligned:
                warnings.insert(0, _UNALIGNED)
        page = report_page(
            sets, outcomes, comparisons, curves, faces=arguments.faces, warnings=warnings
        )
        write_report(arguments.report, page)
        say(f"Wrote {arguments.report}")


@contextmanager
def _keeping_warnings() -> Iterator[list[str]]:
    warnings: list[str] = []

    class Keeper(logging.StreamHandler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())
            super().emit(record)  # With a handler of ours, Python's own would print nothing.

    package, keeper = logging.getLogger("recognition"), Keeper()
    keeper.setFormatter(PrintableFormatter())
    package.addHandler(keeper)
    try:
        yield warnings
    finally:
        package.removeHandler(keeper)


def _seen(
    paths: dict[str, str], sets: dict[str, EvaluationSet], are_aligned: bool
) -> set[tuple[str, str]]:
    """The models and sets that share people. Each is warned of."""
    seen = set()
    for model, lineage in zip(paths, map(Lineage, paths.values()), strict=True):
        for name, scored in sets.items():
            images = scored.unchecked_images()
            people = [person for part in images for person in getattr(part, "class_names", ())]
            people += scored.pair_set.people if isinstance(scored, PairVerification) else []
            if proof := lineage.found_in(name, people, images if are_aligned else []):
                logger.warning(f"{proof} The figures of {model} on it are too good. {ADVICE}")
                seen.add((model, name))
    return seen


def _open_sets(arguments: argparse.Namespace) -> dict[str, EvaluationSet]:
    if bool(arguments.gallery) != bool(arguments.probes):
        raise InputError("Identification needs both --gallery and --probes.")
    if not arguments.sets and not arguments.probes:
        raise InputError("Name a SET to evaluate on, or give --gallery and --probes.")
    if arguments.all_pairs and not arguments.sets:
        raise InputError("--all-pairs scores the pairs of a SET. Name one, or leave it out.")
    has_lists = arguments.probes or arguments.all_pairs
    if not has_lists and (arguments.path_column or arguments.label_column):
        raise InputError(
            "Columns are named for --gallery and --probes, which are not given, or for --all-pairs."
        )
    if not has_lists and arguments.labels_from:
        raise InputError("--labels-from is for --gallery and --probes. For a SET, add --all-pairs.")
    # Beside other sets, --images is the folder of their pair lists.
    lists = list_options(arguments) | ({"images": None} if arguments.sets else {})
    paths = name_sets([*arguments.sets, *filter(None, [arguments.probes])])
    probes_name = list(paths)[-1] if arguments.probes else None
    return {
        name: open_identification(arguments.gallery, path, **lists)
        if name == probes_name
        else _open_set(path, arguments)
        for name, path in paths.items()
    }


def _open_set(path: str, arguments: argparse.Namespace) -> EvaluationSet:
    try:
        if arguments.all_pairs:
            return open_all_pairs(path, **list_options(arguments))
        found = open_evaluation_set(path, arguments.folder, arguments.one_to_many)
        return with_all_pairs(found) if isinstance(found, PairVerification) else found
    except InputError as error:
        if path and (find_model_folder(path) or path.lower().endswith((".onnx", ".pt", ".pth"))):
            raise InputError(
                f"{error}\nIf {path} is a model, write --compare before it."
            ) from error
        raise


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
    runs = [read_run(path) for path in find_runs(arguments.folders)]
    names, settings = short_names(runs), [migrated(flattened(run.settings)) for run in runs]
    differences = {
        key: [_as_override(run[key]) if key in run else None for run in settings]
        for key in differing_keys(settings)
    }
    columns = {"run": names, **differences, **results(runs, every_figure=False)}
    rows = [[_shown(cell) for cell in row] for row in zip(*columns.values(), strict=True)]
    print_table(ResultTable(f"{len(runs):,} run(s), each at its best step", list(columns), rows))
    if arguments.csv:
        paths = [str(run.path) for run in runs]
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
