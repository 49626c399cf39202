"""`recognition data check`, `pack`, `split` and `pairs`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any

from recognition.cli.options import (
    if_larger,
    list_options,
    open_detector,
    open_finder,
)
from recognition.cli.outputs import check_not_among, check_outputs
from recognition.curation.check import check_dataset, check_pair_set, exclusions_of, kind_of
from recognition.curation.pack import TooManyUnreadable, pack, save_drawn_pairs
from recognition.curation.review import SHEET_SUFFIXES, save_contact_sheet
from recognition.curation.split import split
from recognition.data import open_dataset, open_pair_set, write_exclusions
from recognition.errors import InputError
from recognition.inference.finder import warn_if_unaligned
from recognition.outputs import write_report
from recognition.terminal import say

_SHOWN = 10


def check_set(arguments: argparse.Namespace) -> int:
    if arguments.contact_sheet and arguments.contact_sheet.suffix.lower() not in SHEET_SUFFIXES:
        raise InputError(f"--contact-sheet {arguments.contact_sheet} must end in .png or .jpg.")
    check_outputs(arguments)
    data: Any
    detector = open_detector(arguments) if arguments.detector else None
    has_columns = arguments.path_column or arguments.label_column or arguments.labels_from
    kind = arguments.kind or (
        "training" if has_columns else kind_of(arguments.path, arguments.folder)
    )
    if kind == "pairs":
        if has_columns:
            raise InputError(
                "Columns are named for training lists. Head a pair list's label 'same'."
            )
        if arguments.write_exclusions:
            raise InputError("--write-exclusions is for training sets, and this is a set of pairs.")
        data = open_pair_set(arguments.path, images=arguments.folder, allow_missing=True)
        report = check_pair_set(data, arguments.workers)
    else:
        data = open_dataset(arguments.path, sequential=True, **list_options(arguments))
        report = check_dataset(data, arguments.workers)
    for output in filter(
        None, (arguments.json, arguments.contact_sheet, arguments.write_exclusions)
    ):
        check_not_among(output, getattr(data, "images", data))
    for line in _report_lines(report):
        say(line)
    warn_if_unaligned([getattr(data, "images", data)], detector)
    if arguments.json:
        write_report(arguments.json, json.dumps(report, indent=1) + "\n")
    if arguments.contact_sheet:
        save_contact_sheet(data, arguments.contact_sheet)
    if arguments.write_exclusions:
        write_exclusions(arguments.write_exclusions, exclusions_of(report), [])
    return 1 if report["unreadable"] else 0


def _report_lines(report: dict[str, Any]) -> Iterator[str]:
    facts = {"source": report["source"], "format": report["format"]}
    if text := report.get("text"):
        facts |= {"encoding": text["encoding"], "separator": text["separator"]}
        facts["columns"] = "; ".join(f"{what}: {where}" for what, where in text["columns"].items())
        facts["skipped rows"] = _counts(text["skipped_rows"]) or "none"
    if "pairs" in report:
        facts["pairs"] = f"{report['pairs']:,}, of which {report['genuine']:,} genuine"
        facts["genuine per fold"] = " ".join(map(str, report["genuine_per_fold"]))
        if report["groups"]:
            facts["groups"] = _counts(report["groups"])
        for key in ("repeated_pairs", "contradictory_pairs", "pairs_of_one_image"):
            facts[key.replace("_", " ")] = f"{report[key]:,}"
    else:
        facts["identities"] = (
            f"{report['classes']:,}, of which {report['classes_with_one_image']:,} with one image"
        )
        facts["images per identity"] = "{min:,} to {max:,}, median {median:g}".format(
            **report["images_per_class"]
        )
    facts["images"] = f"{report['images']:,}"
    facts["sizes"] = _counts(report["sizes"]) or "none"
    if report["sizes"].keys() - {"112x112"}:
        facts["sizes"] += "; images that are not 112x112 may be unaligned"
    yield from (f"{name:<21}{value}" for name, value in facts.items())

    yield f"{'unreadable':<21}{len(report['unreadable']):,}"
    yield from _first_few([entry["reason"] for entry in report["unreadable"]])
    across = report.get("duplicates_across_identities")
    yield f"{'exact duplicates':<21}{len(report['duplicates']):,} group(s)" + (
        "" if across is None else f", of which {across:,} across identities"
    )
    worst_first = sorted(report["duplicates"], key=lambda g: -len(set(g.get("identities", ()))))
    yield from _first_few([_duplicate_line(group) for group in worst_first])


def _counts(counts: dict[str, int]) -> str:
    shown = [f"{name} ({count:,})" for name, count in list(counts.items())[:5]]
    return ", ".join(shown) + (f" and {len(counts) - 5:,} more" if len(counts) > 5 else "")


def _duplicate_line(group: dict[str, list[str]]) -> str:
    line = " = ".join(group.get("files", group["images"])[:4]) + (
        " = ..." if len(group["images"]) > 4 else ""
    )
    people = list(dict.fromkeys(group.get("identities", ())))
    return line + (f" (identities {', '.join(people[:4])})" if len(people) > 1 else "")


def _first_few(lines: Sequence[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:_SHOWN])
    if len(lines) > _SHOWN:
        yield f"  and {len(lines) - _SHOWN:,} more, which --json lists"


def pack_set(arguments: argparse.Namespace) -> None:
    check_outputs(arguments)
    dataset = open_dataset(
        arguments.source, exclude=arguments.exclude, sequential=True, **list_options(arguments)
    )
    if not (finder := open_finder(arguments, skips_unreadable=True)):
        warn_if_unaligned([dataset])
    try:
        packed = pack(
            dataset,
            arguments.destination,
            landmarks=finder.landmarks(dataset) if finder else None,
            size=arguments.size,
            lossless=arguments.lossless,
            workers=arguments.workers,
            max_unreadable_share=arguments.max_unreadable_share,
            if_larger=if_larger(arguments),
        )
    except TooManyUnreadable as error:
        raise InputError(f"{error}\nTo skip them, raise --max-unreadable-share.") from error
    out = arguments.destination
    say(f"Packed {packed.images:,} images of {packed.classes:,} identities in {out}")


def split_set(arguments: argparse.Namespace) -> None:
    check_outputs(arguments)
    dataset = open_dataset(arguments.source, exclude=arguments.exclude, **list_options(arguments))
    warn_if_unaligned([dataset])
    sides = split(
        dataset,
        arguments.destination,
        arguments.validation,
        arguments.test,
        arguments.seed,
        arguments.workers,
    )
    for name, packed in sides.items():
        side = arguments.destination / name
        say(f"{packed.images:,} images of {packed.classes:,} people in {side}")


def draw_set(arguments: argparse.Namespace) -> None:
    check_outputs(arguments)
    dataset = open_dataset(arguments.source, exclude=arguments.exclude, **list_options(arguments))
    check_not_among(out := arguments.destination, dataset)
    pair_set = save_drawn_pairs(
        dataset, arguments.destination, count=arguments.pairs, seed=arguments.seed
    )
    say(f"Wrote {len(pair_set):,} pairs of {len(pair_set.images):,} images to {out}")
