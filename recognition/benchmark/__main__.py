"""python -m recognition.benchmark head|growth|step, alone or under torchrun."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from recognition.errors import InputError

_CONTENDERS = {
    "sgd": "ours with CenterSGD",
    "lamb": "ours with CenterLamb",
    "sgd-bf16": "ours with bf16 momentum",
    "plain": "ours without the fused kernels",
    "dense": "top-k sampling, a dense gradient and torch's SGD",
    "pml": "pytorch-metric-learning's ArcFaceLoss, in one process and unsampled",
}
_CASES = [(100_000, 1.0, 128), (1_000_000, 0.1, 128), (500_000, 0.1, 1024)]


def main() -> None:
    arguments = _parser().parse_args()
    import torch

    from recognition.distributed import choose_device, process_group, rank, world_size
    from recognition.errors import check_range
    from recognition.training.failure import reporting_once
    from recognition.training.memory import keep_freed_memory

    keep_freed_memory()  # As the trainer does.
    with reporting_once():
        check_range("--repeats", arguments.repeats, at_least=1)
        check_range("--threads", arguments.threads, at_least=1)
        device = choose_device(arguments.device)
        torch.set_num_threads(arguments.threads)
        with process_group(device):
            _say(f"{world_size()} {device.type} process(es), {arguments.threads} thread(s) each")
            results = [asdict(result) for result in arguments.run(arguments, device)]
            if arguments.json and rank() == 0:
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")


def _run_head(arguments: argparse.Namespace, device: Any) -> list[Any]:
    from recognition.benchmark.head import Case, measure_head
    from recognition.distributed import rank, world_size
    from recognition.training.memory import capacity

    limit = arguments.memory_gib * 2**30 if arguments.memory_gib else capacity(device) / 2
    results = []
    for classes, sample_rate, batch_size in arguments.case or _CASES:
        case = Case(classes, sample_rate, batch_size, arguments.dim)
        if case.batch_size % world_size():
            raise InputError(f"--case: make the batch a multiple of the {world_size()} ranks.")
        _say(f"\n{case}\n  head      centres        ms  floor ms  / floor   peak MiB  / state")
        for contender in arguments.heads:
            if case.bytes_needed(contender) > limit or (contender == "pml" and world_size() > 1):
                _say(f"  {contender:9} skipped: it needs more memory, or one process")
                continue
            for found in measure_head(
                case, contender, arguments.centers, arguments.repeats, device
            ):
                results.append(found)
                _say(
                    f"  {contender:9} {found.centers:8}{found.milliseconds:9.1f}"
                    f"{found.floor_milliseconds:10.1f}{found.time_ratio:9.2f}"
                    f"{found.peak_mib:11,.0f}{found.memory_ratio:9.2f}"
                )
    if arguments.plot and results and rank() == 0:
        from recognition.benchmark.plot import save_plot

        save_plot(results, arguments.plot)
    return results


def _run_growth(arguments: argparse.Namespace, device: Any) -> list[Any]:
    from recognition.benchmark.head import measure_growth

    if not 1 <= arguments.sampled <= min(arguments.classes):
        raise InputError("--sampled must be from 1 to the smallest of --classes.")
    results = list(measure_growth(arguments.classes, arguments.sampled, arguments.repeats, device))
    for found in results:
        _say(f"{found.case}: {found.milliseconds:.1f} ms, {found.time_ratio:.2f} × the first")
    return results


def _run_step(arguments: argparse.Namespace, device: Any) -> list[Any]:
    from recognition.benchmark.step import measure_step
    from recognition.train import compose_config

    config = compose_config(["data=synthetic", *arguments.overrides])
    found = measure_step(config, arguments.repeats, device)
    _say(
        f"step {found.milliseconds:,.0f} ms, backbone {found.backbone_milliseconds:,.0f} ms, "
        f"floor {found.floor_milliseconds:,.0f} ms: {found.time_ratio:.3f} × (backbone + floor), "
        f"{found.samples_per_second:,.1f} samples/s, peak {found.peak_mib:,.0f} MiB"
    )
    return [found]


def _say(text: str) -> None:
    from recognition.distributed import rank

    if rank() == 0:
        print(text, flush=True)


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
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    common.add_argument("--threads", type=int, default=1, help="for each process (default: 1)")
    common.add_argument("--repeats", type=int, default=7, help="timed rounds (default: 7)")
    common.add_argument("--json", type=Path, metavar="FILE")
    parser = argparse.ArgumentParser(prog="python -m recognition.benchmark")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    head = commands.add_parser("head", parents=[common], help="heads against the floor")
    head.set_defaults(run=_run_head)
    head.add_argument("--case", type=_case, action="append", metavar="CLASSES,RATE,BATCH")
    head.add_argument("--dim", type=int, default=512, help="the embedding's size (default: 512)")
    head.add_argument(
        "--heads",
        nargs="+",
        choices=_CONTENDERS,
        default=["sgd", "lamb", "dense", "pml"],
        metavar="HEAD",
        help="; ".join(f"{name}: {meaning}" for name, meaning in _CONTENDERS.items()),
    )
    head.add_argument(
        "--centers",
        type=lambda name: [name],
        choices=[["random"], ["trained"]],
        default=["random", "trained"],
        metavar="random|trained",
        help="default: both",
    )
    head.add_argument("--memory-gib", type=float, help="skip larger heads (default: half of all)")
    head.add_argument("--plot", type=Path, metavar="FILE")

    growth = commands.add_parser("growth", parents=[common], help="more classes, the same sample")
    growth.set_defaults(run=_run_growth)
    growth.add_argument("--classes", type=int, nargs="+", default=[200_000, 2_000_000])
    growth.add_argument("--sampled", type=int, default=20_000, help="default: %(default)s")

    step = commands.add_parser("step", parents=[common], help="the trainer's whole step")
    step.set_defaults(run=_run_step)
    step.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="on top of data=synthetic")
    return parser


if __name__ == "__main__":
    main()
