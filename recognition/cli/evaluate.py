"""`recognition evaluate`."""

import argparse
import json
import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recognition.cli.faces import add_face_options, open_finder
from recognition.cli.options import (
    MODEL_HELP,
    add_command,
    add_inference_options,
    add_list_options,
    embedder_for,
    list_options,
    on_all_ranks,
    user_path,
)
from recognition.errors import InputError
from recognition.files import write_text_atomically
from recognition.printing import PrintableFormatter, print_table, printable, say

if TYPE_CHECKING:
    from recognition.evaluation.protocols.sets import EvaluationSet

logger = logging.getLogger(__name__)
_UNALIGNED = "Some images seem not to be aligned, which costs accuracy. --detect aligns them."


def register(commands: Any) -> None:
    summary = "measure a model on verification and identification sets"
    add = add_command(commands, "evaluate", run, summary, json=".json", report=".html")
    add("model", metavar="MODEL", help=MODEL_HELP)
    add(
        "sets",
        metavar="SET",
        nargs="*",
        help="a .bin file, a pair list, folders of identities or an IJB folder; or name=path",
    )
    add(
        "--compare",
        action="append",
        default=[],
        metavar="MODEL",
        help="another model, as path or name=path, to set against the first; may be repeated",
    )
    add("--all-pairs", action="store_true", help="score every pair of each SET's labelled images")
    add("--gallery", metavar="LIST", help="labelled images to search")
    add("--probes", metavar="LIST", help="labelled images to search for")
    add_list_options(add)
    add("--json", type=user_path, metavar="FILE", help="write every figure")
    add("--report", type=user_path, metavar="FILE", help="write an HTML page")
    meaning = "put photographs and names in the report; default: no"
    add("--faces", action=argparse.BooleanOptionalAction, default=False, help=meaning)
    add_face_options(add)
    # Abbreviations that the options for columns would make ambiguous.
    add("--p", dest="probes", help=argparse.SUPPRESS)
    add("--l", "--la", dest="landmarks", help=argparse.SUPPRESS)
    add_inference_options(add)


def run(arguments: argparse.Namespace) -> None:
    from recognition.distributed import failing_together, rank
    from recognition.evaluation.naming import name_models
    from recognition.evaluation.report.comparison import compare
    from recognition.evaluation.report.history import training_curves
    from recognition.evaluation.report.page import report_page
    from recognition.evaluation.seen import SEEN_KEY
    from recognition.inference.detection.unaligned import warn_if_unaligned
    from recognition.models import open_model

    with on_all_ranks(arguments), _keeping_warnings() as warnings:
        with failing_together():
            paths = name_models([arguments.model, *arguments.compare])
            embedders = {
                key: embedder_for(open_model(own), arguments) for key, own in paths.items()
            }
            sets, finder = _open_sets(arguments), open_finder(arguments)
        with failing_together():
            seen = _seen(paths, sets, are_aligned=not finder) if rank() == 0 else set()
        unaligned = False
        if finder:
            sets = {name: own.with_faces(finder) for name, own in sets.items()}
        else:
            unchecked = (images for own in sets.values() for images in own.unchecked_images())
            unaligned = warn_if_unaligned(unchecked)
        is_first = rank() == 0
        outcomes, comparisons = {}, {}
        for name, evaluation_set in sets.items():
            outcomes[name] = {
                model: evaluation_set.run(embedder, printable(f"{model} on {name}"))
                for model, embedder in embedders.items()
            }
            for model, outcome in outcomes[name].items():
                outcome.details[SEEN_KEY] = (model, name) in seen
                outcome.protocol += f" Mirror images: {'no' if arguments.no_flip else 'added'}."
            if is_first:
                comparisons[name] = compare(outcomes[name])
                _print_comparison(name, comparisons[name])
    if is_first and arguments.json:
        write_text_atomically(arguments.json, json.dumps(comparisons, indent=2) + "\n")
    if is_first and arguments.report:
        curves = {name: training_curves(Path(path)) for name, path in paths.items()}
        if not arguments.faces:
            count = f"The command printed {len(warnings)} warning(s), which may name people."
            warnings = [_UNALIGNED] * unaligned + [count] * bool(warnings)
        page = report_page(
            sets, outcomes, comparisons, curves, faces=arguments.faces, warnings=warnings
        )
        write_text_atomically(arguments.report, page)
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
    paths: dict[str, str], sets: dict[str, "EvaluationSet"], are_aligned: bool
) -> set[tuple[str, str]]:
    """The models and sets that share people. Each is warned of."""
    from recognition.evaluation.protocols.pair_verification import PairVerification
    from recognition.evaluation.seen import ADVICE, Lineage

    seen = set()
    for model, lineage in zip(paths, map(Lineage, paths.values()), strict=True):
        for name, own in sets.items():
            images = own.unchecked_images()
            people = [person for part in images for person in getattr(part, "class_names", ())]
            people += own.pair_set.people if isinstance(own, PairVerification) else []
            if proof := lineage.found_in(name, people, images if are_aligned else []):
                logger.warning(f"{proof} The figures of {model} on it are too good. {ADVICE}")
                seen.add((model, name))
    return seen


def _open_sets(arguments: argparse.Namespace) -> dict[str, "EvaluationSet"]:
    from recognition.evaluation.naming import name_sets
    from recognition.evaluation.protocols.identification import open_identification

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


def _open_set(path: str, arguments: argparse.Namespace) -> "EvaluationSet":
    from recognition.evaluation.protocols.all_pairs import open_all_pairs
    from recognition.evaluation.protocols.sets import open_evaluation_set
    from recognition.models import find_model_folder

    try:
        if arguments.all_pairs:
            return open_all_pairs(path, **list_options(arguments))
        return open_evaluation_set(path, arguments.folder)
    except InputError as error:
        if path and (find_model_folder(path) or path.lower().endswith((".onnx", ".pt", ".pth"))):
            raise InputError(
                f"{error}\nIf {path} is a model, write --compare before it."
            ) from error
        raise


def _print_comparison(name: str, comparison: dict[str, Any]) -> None:
    from recognition.evaluation.report.comparison import tables

    print(textwrap.fill(printable(f"{name}: {comparison['protocol']}"), 100))
    for table in tables(comparison):
        print_table(table)
    print(flush=True)
