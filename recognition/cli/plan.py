"""`recognition plan`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict

from recognition.cli.outputs import check_outputs
from recognition.jobs.composition import Composer
from recognition.jobs.plan import plan_run
from recognition.outputs import write_report
from recognition.tasks.planning import Change, Plan
from recognition.terminal import ResultTable, amount, print_table, say

_SECONDS_A_DAY = 24 * 3600


def plan(arguments: argparse.Namespace) -> None:
    check_outputs(arguments)
    composer = Composer.find(arguments.config_name, arguments.config_dir)
    found = plan_run(
        composer.single_run(arguments.overrides)[0],
        ranks=arguments.ranks,
        capacity=arguments.gpu_memory and arguments.gpu_memory * 2**30,
        images=arguments.images,
        identities=arguments.identities,
        speed=arguments.speed,
    )
    people = f" of {found.identities:,} identities" if found.identities else ""
    say(
        f"{found.steps:,} steps of {found.batch_size:,} on {found.ranks:,} {found.device} "
        f"rank(s), over {found.images:,} images{people}."
    )
    items = {**found.memory_items, "in all": found.memory_bytes}
    rows = [(name, amount(size)) for name, size in items.items()]
    print_table(ResultTable("Memory of a rank, as calculated", rows[0], rows[1:]))
    print()
    for line in (*_verdict(found), *_saves(found), *_work(found), *found.notes):
        say(line)
    if arguments.json:
        write_report(arguments.json, json.dumps(asdict(found), indent=1) + "\n")


def _verdict(found: Plan) -> Iterator[str]:
    capacity = amount(found.capacity_bytes)
    if found.fits:
        way = ", as the trainer will recompute activations" if found.recomputes_activations else ""
        yield f"It fits in {capacity}{way}."
        if found.is_tight:
            yield "That is tight. Try a few steps first, with train.stop_after_steps=20."
    elif found.changes:
        first, *others = map(_as_typed, found.changes)
        yield f"It does not fit in {capacity}. The smallest change that makes it fit: {first}"
        yield from (f"  or: {other}" for other in others)
    else:
        yield (
            f"It does not fit in {capacity}, and no number of ranks would mend that. Choose a "
            "smaller backbone or backbone.embedding_dim, or a device with more memory."
        )


def _as_typed(change: Change) -> str:
    return " ".join(
        f"{key}{' ' if key.startswith('--') else '='}{str(value).lower()}"
        for key, value in change.items()
    )


def _saves(found: Plan) -> Iterator[str]:
    size, kept = found.checkpoint_bytes, found.checkpoints_kept
    yield (
        f"A checkpoint takes {amount(size)}. The run holds up to {kept:,} at a time, which take "
        f"{amount(kept * size)}."
    )
    if found.saving_bytes:
        copy = amount(found.saving_bytes)
        yield f"Saving in the background takes up to {copy} a rank of the host's memory."


def _work(found: Plan) -> Iterator[str]:
    total = sum(found.operations.values())
    head = found.operations["head"] / max(1, total)
    yield f"The run takes {total:.2g} floating-point operations, {head:.0%} of them in the head."
    rate = found.images_per_second or found.images_loaded / _SECONDS_A_DAY
    loading = (
        f"the loaders must deliver {_rounded(rate)} images a second, or "
        f"{_rounded(rate / found.ranks)} for each rank."
    )
    if found.seconds is None:
        yield f"It reads {found.images_loaded:,} images. To end within a day, {loading}"
        yield "For its time, add --speed with the train/samples_per_second of a short trial."
    else:
        yield f"At the speed that you gave, it takes {_duration(found.seconds)}, and {loading}"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _duration(seconds: float) -> str:
    for unit, length in (("days", _SECONDS_A_DAY), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} seconds"
