"""`recognition data check`, `pack`, `split` and `pairs`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from recognition.cli.faces import add_detector_option, add_face_options, open_detector, open_finder
from recognition.cli.options import (
    add_command,
    add_list_options,
    if_larger,
    list_options,
    number_within,
    user_path,
)
from recognition.cli.outputs import FILE, FOLDER, check_not_among, check_outputs
from recognition.errors import InputError
from recognition.files import write_text_atomically
from recognition.printing import say

_SHOWN = 10
_SOURCES = "RecordIO, folders of identities, a list file, or tar or Parquet shards"


def register(commands: Any) -> None:
    summary = "say what a set is and what is wrong with it"
    status = "The exit status is 1 if an image is unreadable."
    outputs = {"json": ".json", "contact_sheet": FILE, "write_exclusions": FILE}
    add = check = add_command(commands, "check", _check, summary, status, **outputs)
    add("path", metavar="PATH", help=f"{_SOURCES}; or a .bin or a pair list")
    add("--json", type=_path, metavar="FILE", help="save the full report")
    add("--contact-sheet", type=_path, metavar="FILE", help="save sample faces as .png or .jpg")
    add(
        "--write-exclusions",
        type=_path,
        metavar="FILE",
        help="save unreadable images and duplicates as an exclusion list",
    )
    add("--kind", choices=("training", "pairs"), help="what PATH is (default: detected)")
    add_detector_option(add, "check with this copy of YuNet that the faces are aligned")

    summary = "write a set as InsightFace RecordIO, aligning it if asked"
    add = pack = add_command(commands, "pack", _pack, summary, destination=FOLDER)
    add("source", metavar="SOURCE", help=_SOURCES)
    add("destination", type=_path, metavar="DEST", help="a new folder")
    add_face_options(add)
    add(
        "--la", dest="landmarks", help=argparse.SUPPRESS
    )  # an abbreviation from before --label-column
    add("--size", type=int, metavar="PIXELS", help="the side to resize or align to")
    add("--lossless", action="store_true", help="store changed images as PNG instead of JPEG")
    add("--exclude", metavar="FILE", help="an exclusion list")
    add(
        "--max-unreadable-share",
        type=float,
        default=0.01,
        metavar="SHARE",
        help="skip and list unreadable images up to this share (default: %(default)s)",
    )

    summary = "divide a set by person, into DEST/train, DEST/validation and DEST/test"
    add = split = add_command(commands, "split", _split, summary, destination=FOLDER)
    add("source", metavar="SOURCE", help="folders of identities, a list file or RecordIO")
    add("destination", type=_path, metavar="DEST", help="a new folder")
    for name in ("--validation", "--test"):
        meaning = "its share of the people (default: %(default)s)"
        add(name, type=number_within(0, 1), default=0.1, metavar="SHARE", help=meaning)
    add("--exclude", metavar="FILE", help="an exclusion list")
    add("--seed", type=int, default=0, help="default: %(default)s")
    for add in (check, pack, split):
        add("--workers", type=int, metavar="N", help="default: one for each core")
        add_list_options(add)

    summary = "draw a balanced ten-fold verification set"
    add = add_command(commands, "pairs", _pairs, summary, destination=FILE)
    add("source", metavar="SOURCE", help="folders of identities, a list file or RecordIO")
    add("destination", type=_path, metavar="DEST", help="a new .bin, or else a pair list")
    add("--pairs", type=int, metavar="N", help="a multiple of 20 (default: up to 6000)")
    add("--p", "--pa", dest="pairs", type=int, help=argparse.SUPPRESS)  # from before --path-column
    add_list_options(add)
    add("--exclude", metavar="FILE", help="an exclusion list")
    add("--seed", type=int, default=0, help="default: %(default)s")


def _path(text: str) -> Path:
    return user_path(text).resolve()


def _check(args: argparse.Namespace) -> int:
    from recognition.data import open_dataset, open_pair_set, write_exclusions
    from recognition.data.tools import check
    from recognition.data.tools.contact_sheet import SHEET_SUFFIXES, save_contact_sheet
    from recognition.inference.detection.unaligned import warn_if_unaligned

    if args.contact_sheet and args.contact_sheet.suffix.lower() not in SHEET_SUFFIXES:
        raise InputError(f"--contact-sheet {args.contact_sheet} must end in .png or .jpg.")
    check_outputs(args)
    data: Any
    detector = open_detector(args) if args.detector else None
    has_columns = args.path_column or args.label_column
    kind = args.kind or ("training" if has_columns else check.kind_of(args.path, args.folder))
    if kind == "pairs":
        if has_columns:
            raise InputError(
                "Columns are named for training lists. Head a pair list's label 'same'."
            )
        if args.write_exclusions:
            raise InputError("--write-exclusions is for training sets, and this is a set of pairs.")
        data = open_pair_set(args.path, images=args.folder, allow_missing=True)
        report = check.check_pair_set(data, args.workers)
    else:
        data = open_dataset(args.path, sequential=True, **list_options(args))
        report = check.check_dataset(data, args.workers)
    for output in filter(None, (args.json, args.contact_sheet, args.write_exclusions)):
        check_not_among(output, getattr(data, "images", data))
    for line in _report_lines(report):
        say(line)
    warn_if_unaligned([getattr(data, "images", data)], detector)
    if args.json:
        write_text_atomically(args.json, json.dumps(report, indent=1) + "\n")
    if args.contact_sheet:
        save_contact_sheet(data, args.contact_sheet)
    if args.write_exclusions:
        write_exclusions(args.write_exclusions, check.exclusions_of(report), [])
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


def _pack(args: argparse.Namespace) -> None:
    from recognition.data import open_dataset
    from recognition.data.tools.pack import TooManyUnreadable, pack
    from recognition.inference.detection.unaligned import warn_if_unaligned

    check_outputs(args)
    dataset = open_dataset(args.source, exclude=args.exclude, sequential=True, **list_options(args))
    if not (finder := open_finder(args, skips_unreadable=True)):
        warn_if_unaligned([dataset])
    try:
        packed = pack(
            dataset,
            args.destination,
            landmarks=finder.landmarks(dataset) if finder else None,
            size=args.size,
            lossless=args.lossless,
            workers=args.workers,
            max_unreadable_share=args.max_unreadable_share,
            if_larger=if_larger(args),
        )
    except TooManyUnreadable as error:
        raise InputError(f"{error}\nTo skip them, raise --max-unreadable-share.") from error
    say(f"Packed {packed.images:,} images of {packed.classes:,} identities in {args.destination}")


def _split(args: argparse.Namespace) -> None:
    from recognition.data import open_dataset
    from recognition.data.tools.split import split
    from recognition.inference.detection.unaligned import warn_if_unaligned

    check_outputs(args)
    dataset = open_dataset(args.source, exclude=args.exclude, **list_options(args))
    warn_if_unaligned([dataset])
    sides = split(dataset, args.destination, args.validation, args.test, args.seed, args.workers)
    for name, packed in sides.items():
        say(f"{packed.images:,} images of {packed.classes:,} people in {args.destination / name}")


def _pairs(args: argparse.Namespace) -> None:
    from recognition.data import open_dataset
    from recognition.data.pairs.saving import save_drawn_pairs

    check_outputs(args)
    dataset = open_dataset(args.source, exclude=args.exclude, **list_options(args))
    check_not_among(args.destination, dataset)
    pair_set = save_drawn_pairs(dataset, args.destination, count=args.pairs, seed=args.seed)
    say(f"Wrote {len(pair_set):,} pairs of {len(pair_set.images):,} images to {args.destination}")
