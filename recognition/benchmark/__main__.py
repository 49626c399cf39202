"""python -m recognition.benchmark COMMAND, alone or under torchrun.

A command's options are the arguments of `measure_COMMAND`, which yields tables as lists of rows.
"""

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

from recognition.errors import check_range
from recognition.terminal import ResultTable, print_table

_MODULES = {
    "head": "head.timing",
    "growth": "head.timing",
    "launches": "head.launches",
    "step": "training",
    "checkpoint": "training",
    "loader": "reading",
    "index": "reading",
    "archives": "reading",
    "pairs": "embeddings",
    "search": "embeddings",
}
_CONTENDERS = {
    "sgd": "ours with CenterSGD",
    "lamb": "ours with CenterLamb",
    "sgd-bf16": "ours with bf16 momentum",
    "plain": "ours without the fused kernels",
    "dense": "top-k sampling, a dense gradient and torch's SGD",
    "pml": "pytorch-metric-learning's ArcFaceLoss, in one process and unsampled",
}


def main(argv: list[str] | None = None) -> None:
    options = vars(_parser().parse_args(argv))
    import torch

    from recognition.distributed import choose_device, process_group, rank, world_size
    from recognition.jobs.endings import reporting_once
    from recognition.training.memory import keep_freed_memory

    name, module, threads, out = map(options.pop, ("command", "module", "threads", "json"))
    measure = getattr(importlib.import_module(f"recognition.benchmark.{module}"), f"measure_{name}")
    keep_freed_memory()  # As the trainer does.
    with reporting_once():
        check_range("--repeats", options.get("repeats", 1), at_least=1)
        check_range("--threads", threads, at_least=1)
        device = choose_device(options.get("device", "cpu"))
        options |= {"device": device} if "device" in options else {}
        torch.set_num_threads(threads)
        with process_group(device):
            title = f"{name}: {world_size()} {device.type} process(es), {threads} thread(s) each"
            results = []
            for rows in measure(**options):
                results += rows
                if rows and rank() == 0:
                    cells = [list(map(_cell, row.values())) for row in rows]
                    print_table(ResultTable(title, list(rows[0]), cells))
            if out and rank() == 0:
                out.write_text(json.dumps(results, indent=1) + "\n")


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _case(text: str) -> tuple[int, float, int]:
    try:
        classes, rate, batch_size = text.split(",")
        case = int(float(classes)), float(rate), int(batch_size)
        if min(case) > 0 and case[1] <= 1:
            return case
    except (ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"{text} is not CLASSES,RATE,BATCH, such as 1e6,0.1,128")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m recognition.benchmark")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def command(name: str, summary: str, *, repeats: int = 7, on_devices: bool = False) -> Any:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(module=_MODULES.get(name, name))
        add = subparser.add_argument
        if on_devices:
            add("--device", choices=["auto", "cpu", "cuda"], default="auto")
        if repeats:
            add("--repeats", type=int, default=repeats, help="timed rounds (default: %(default)s)")
        add("--threads", type=int, default=1, help="for each process (default: 1)")
        add("--json", type=Path, metavar="FILE")
        return add

    add = command("head", "heads against the floor", on_devices=True)
    add("--case", type=_case, action="append", dest="cases", metavar="CLASSES,RATE,BATCH")
    add("--dim", type=int, default=512, help="the embedding's size (default: 512)")
    add(
        "--heads",
        nargs="+",
        choices=_CONTENDERS,
        default=["sgd", "lamb", "dense", "pml"],
        metavar="HEAD",
        help="; ".join(f"{name}: {meaning}" for name, meaning in _CONTENDERS.items()),
    )
    kinds = ["random", "trained"]
    add("--centers", nargs=1, choices=kinds, default=kinds, help="default: both")
    add("--memory-gib", type=float, help="skip larger heads (default: half of all)")
    add("--plot", type=Path, metavar="FILE")

    add = command("growth", "more classes, the same sample", on_devices=True)
    add("--classes", type=int, nargs="+", default=[200_000, 2_000_000])
    add("--sampled", type=int, default=20_000, help="default: %(default)s")

    add = command("launches", "count what a step of the head asks of a GPU", repeats=0)
    add("--case", type=_case, action="append", dest="cases", metavar="CLASSES,RATE,BATCH")
    add("--ranks", type=int, default=8, help="GPUs that share the step (default: 8)")
    add("--dim", type=int, default=512, help="the embedding's size (default: 512)")
    add("--margin", choices=["arcface", "cosface"], default="arcface")

    add = command("step", "the trainer's whole step", on_devices=True)
    add("overrides", nargs="*", metavar="KEY=VALUE", help="on top of data=synthetic")
    add("--conventional", action="store_true", help="also time a conventional trainer's step")

    add = command("race", "train several settings, and time them", repeats=0, on_devices=True)
    add("overrides", nargs="*", metavar="KEY=VALUE", help="what the settings have in common")
    add(
        "--setting",
        action="append",
        dest="settings",
        metavar="'KEY=VALUE ...'",
        help="one contender's overrides; repeat it (default: pace=plain, and pace=fast)",
    )
    add(
        "--sets", nargs="+", required=True, metavar="SET", help="unseen people, scored in all pairs"
    )
    add("--points", type=int, default=5, help="scorings of each run (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE", help="draw the rejects against the seconds")

    add = command("checkpoint", "save 1M classes; run it again to load them", repeats=0)
    add("folder", type=Path)
    add("overrides", nargs="*", metavar="KEY=VALUE")

    add = command("loader", "one loader process against torchvision's ImageFolder")
    add("folder", type=Path, nargs="?", help="112×112 JPEGs by identity (default: drawn ones)")

    add = command("index", "opening RecordIO of WebFace42M's length, and of a tenth", repeats=3)
    add("--records", type=int, default=42_474_557, help="each takes about 80 bytes in TMPDIR")

    add = command("archives", "opening zips and tars, at first and afterwards", repeats=0)
    add("--members", type=int, default=1_000_000, dest="count", help="default: %(default)s")

    add = command("templates", "scoring a made-up set of IJB-C's size", repeats=0)
    add("--fraction", type=float, default=1.0, help="of IJB-C's images and pairs")

    add = command("pairs", "`evaluate --all-pairs` on made-up embeddings", repeats=3)
    add("--faces", type=int, default=30_000, help="default: %(default)s")
    add("--per-person", type=int, default=10, help="default: %(default)s")
    add("--dim", type=int, default=512, help="the embedding's size (default: 512)")

    add = command("align", "`data align` against OpenCV's own single pass", repeats=3)
    add("photos", type=Path, help="a folder of photographs")
    add("--detector", type=Path, metavar="FILE", help="YuNet's file, which is otherwise fetched")
    add("--copies", type=int, default=1, help="make the album this many times as large")

    add = command("search", "`identify`, `cluster` and `merge` on made-up embeddings", repeats=0)
    add("--faces", type=int, default=100_000, help="default: %(default)s")
    return parser


if __name__ == "__main__":
    main()
