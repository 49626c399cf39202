"""`recognition data audit`."""

import argparse
from typing import Any

from recognition.cli.faces import add_aligned
from recognition.cli.options import (
    MODEL_HELP,
    add_command,
    add_inference_options,
    add_list_options,
    embedder_for,
    list_options,
    number_within,
    on_all_ranks,
    positive_integer,
    user_path,
)
from recognition.cli.outputs import FOLDER
from recognition.printing import ResultTable, print_table, say

_PRINTED_ROWS = 5


def register(commands: Any) -> None:
    summary = "rank likely wrong labels, duplicate identities and overlap with test sets"
    add = add_command(commands, "audit", run, summary, out=FOLDER)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("source", metavar="SOURCE", help="a training set")
    add(
        "--against",
        nargs="+",
        action="extend",
        default=[],
        metavar="SET",
        help="verification sets whose people should not be trained on",
    )
    # An abbreviation that --allow-code would make ambiguous.
    add("--a", dest="against", nargs="+", action="extend", help=argparse.SUPPRESS)
    add("--out", type=user_path, default="audit", metavar="FOLDER", help="new; default: audit")
    add(
        "--margin",
        type=number_within(-2, 2),
        help="exclude an image whose cosine to another identity exceeds that to its own by this "
        "much; default: estimated",
    )
    add(
        "--same-person",
        type=number_within(-1, 1),
        metavar="COSINE",
        help="take two identities above this cosine for one person; default: estimated",
    )
    add(
        "--top",
        type=positive_integer,
        default=10_000,
        metavar="N",
        help="rows in each list, unless more are excluded; default: %(default)s",
    )
    add_list_options(add)
    add_aligned(add)
    add_inference_options(add)


def run(arguments: argparse.Namespace) -> None:
    from recognition.data import open_dataset
    from recognition.distributed import failing_together, rank
    from recognition.evaluation.audit.findings import (
        EXCLUSIONS_FILE,
        REVIEW_FILE,
        cell_text,
        rank_findings,
        write_findings,
    )
    from recognition.evaluation.audit.people import open_people
    from recognition.evaluation.audit.scores import audit
    from recognition.evaluation.naming import name_sets
    from recognition.inference.detection.unaligned import warn_if_unaligned
    from recognition.models import open_model

    out = arguments.out.resolve()
    with on_all_ranks(arguments):
        is_first = rank() == 0
        with failing_together():
            embedder = embedder_for(open_model(arguments.model), arguments)
            dataset = open_dataset(arguments.source, **list_options(arguments))
            sets = {name: open_people(path) for name, path in name_sets(arguments.against).items()}
        warn_if_unaligned([dataset])
        result = audit(embedder, dataset, sets, arguments.same_person, arguments.margin)
    if not is_first:
        return
    findings = rank_findings(result, dataset, sets, arguments.top)
    write_findings(out, findings, f"Audit of {arguments.source}")
    print(
        f"{len(dataset):,} images of {dataset.num_classes:,} identities. Excluding at "
        f"--margin {result.margin:.3f} --same-person {result.same_person:.3f}"
    )
    for finding in findings:
        rows = [list(map(cell_text, row)) for row in finding.rows[:_PRINTED_ROWS]]
        for row, file in zip(rows, finding.files or [], strict=False):
            row[0] = file
        title = f"{finding.name}.csv: {finding.excluded:,} excluded"
        print_table(ResultTable(title, finding.header, rows))
    print()
    say(f"Review them by eye in {out / REVIEW_FILE}.")
    say(f"To take them as they are, train with data.exclude={out / EXCLUSIONS_FILE}")
