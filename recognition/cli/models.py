"""`recognition import` and `recognition export`."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from recognition.cli.arguments import FILE, Folder
from recognition.cli.options import if_larger
from recognition.cli.outputs import check_output, check_outputs
from recognition.data import PairSet, open_images
from recognition.errors import InputError, check_range
from recognition.evaluation import open_verification_sets
from recognition.evaluation.calibration import best_pixels, calibrate
from recognition.evaluation.seen import ADVICE, Lineage
from recognition.inference.thresholds import how_to_calibrate
from recognition.inference.verdicts import PAIR_RATE
from recognition.models import Facts, open_model
from recognition.models.bundle import complete_bundle
from recognition.models.export import (
    Calibration,
    OnnxExport,
    Target,
    export_arcface_torch,
    export_folder,
    export_onnx,
)
from recognition.models.hub import licence_line
from recognition.models.onnx.int8 import sample_faces
from recognition.models.onnx.proof import RUNTIMES
from recognition.outputs import replacing_folder
from recognition.terminal import ResultTable, print_table, say


def import_model(arguments: argparse.Namespace) -> None:
    check_outputs(arguments)
    dest, pixels = arguments.dest, _pixels(arguments)
    pairs = _calibration_set(arguments.calibrate, arguments.source)
    model = open_model(arguments.source, pixels, warn=not pairs)
    check_output(dest, FILE if model.spec is None else Folder("import"), arguments)
    if model.spec and dest.suffix.lower() in (".onnx", ".pt", ".pth", ".ckpt", ".safetensors"):
        raise InputError(
            f"{dest} is named like a file, but this model is imported as a folder. Name a "
            "folder, or write a file with `recognition export`."
        )
    if pairs and model.facts.pixels_are_assumed and model.takes_other_pixels:
        model = model.with_pixels(best_pixels(model.network, pairs[1], if_larger(arguments)))
        say(f"Of the usual conventions, {model.network.pixels} does best on {pairs[0]}.")
    calibrate = _calibration(pairs, arguments)
    if model.spec is None:
        facts = export_onnx(model, dest, Target(skipped_runtimes=RUNTIMES), None, calibrate).facts
    else:
        facts = export_folder(model, dest.resolve(), calibrate)
    network = model.network
    say(
        f"Wrote {dest}: {model.spec['name'] if model.spec else 'an ONNX network'}, from "
        f"{network.image_size} pixels to {network.embedding_dim} numbers. It converts its input to "
        f"{network.pixels}{', which is only assumed' * facts.pixels_are_assumed}."
    )
    _print_facts(str(dest), facts)


def export_model(arguments: argparse.Namespace) -> None:
    check_outputs(arguments)
    out, target = arguments.out or arguments.bundle, _target(arguments)
    pairs = _calibration_set(arguments.calibrate, arguments.model)
    calibrate = _calibration(pairs, arguments)
    images = open_images(arguments.int8) if arguments.int8 else pairs and pairs[1].images
    model = open_model(arguments.model)
    if images:
        model = model.tried_on(images)
    model.check_usable()
    if target is None:
        facts = export_arcface_torch(model, out, calibrate)
        say(f"Wrote {out}")
    else:
        size = model.network.image_size
        faces = sample_faces(images, size, if_larger(arguments)) if images else None
        if target.is_bundled:
            with replacing_folder(out.resolve(), "bundle") as folder:
                report = export_onnx(model, folder / "model.onnx", target, faces, calibrate)
                complete_bundle(folder / "model.onnx", report.trials)
        else:
            report = export_onnx(model, out, target, faces, calibrate)
        _print_report(out, report, "real" if images else "drawn")
        facts = report.facts
    if model.facts.thresholds and not facts.thresholds and arguments.int8:
        say("The model's thresholds do not hold for int8. --calibrate SET measures new ones.")
    elif arguments.bundle and not facts.thresholds:
        say("warning: with no threshold, the bundle gives no verdict. Add --calibrate SET.")
    _print_facts(str(out), facts)


def _target(arguments: argparse.Namespace) -> Target | None:
    """None for arcface_torch's format."""
    out, skipped = arguments.out, tuple(arguments.skip_runtime)
    if bool(out) == bool(arguments.bundle):
        raise InputError("Say what to write, with either --out FILE or --bundle FOLDER.")
    if arguments.fp16 and arguments.int8:
        raise InputError("--fp16 and --int8 both say how to store the weights. Give one.")
    check_range("--batch", arguments.batch or 1, at_most=1024)
    weights = "int8" if arguments.int8 else "fp16" if arguments.fp16 else "fp32"
    target = Target(arguments.opset, arguments.batch, weights, not out, skipped)
    by_suffix = "arcface-torch" if out and out.suffix.lower() in (".pt", ".pth") else "onnx"
    if (arguments.format or by_suffix) == "onnx":
        return target
    if target != Target():
        raise InputError("arcface-torch takes none of ONNX's options. Use --format onnx.")
    if out.suffix.lower() in (".onnx", ".safetensors", ".json"):
        raise InputError(f"{out} would be mistaken for another format. End its name in .pt")
    return None


def _pixels(arguments: argparse.Namespace) -> dict[str, Any]:
    for value in arguments.mean or []:
        check_range("each number of --mean", value, at_least=-255, at_most=255)
    for value in arguments.std or []:
        check_range("each number of --std", value, above=0, at_most=1000)
    if arguments.std and max(arguments.std) < 1:
        raise InputError(
            "--std is below one level of 255, as if pixels went from 0 to 1. Multiply --mean and "
            "--std by 255."
        )
    order = arguments.color_order and arguments.color_order.upper()
    given = {"color_order": order, "mean": arguments.mean, "std": arguments.std}
    return {key: value for key, value in given.items() if value}


def _calibration_set(source: str | None, model: str) -> tuple[str, PairSet] | None:
    if source is None:
        return None
    ((name, pairs),) = open_verification_sets([source]).items()
    if proof := Lineage(model).found_in(name, list(pairs.people), [pairs.images]):
        raise InputError(
            f"--calibrate: {proof} Thresholds from them would not hold on new people. {ADVICE}"
        )
    return name, pairs


def _calibration(
    pairs: tuple[str, PairSet] | None, arguments: argparse.Namespace
) -> Calibration | None:
    return partial(calibrate, *pairs, if_larger=if_larger(arguments)) if pairs else None


def _print_report(out: Path, report: OnnxExport, kind_of_faces: str) -> None:
    say(
        f"Wrote {out}: {report.parameters:,} parameters, and {2 * report.multiply_adds / 1e6:,.1f} "
        f"MFLOPs a face ({report.multiply_adds / 1e6:,.1f} M multiply-adds)."
    )
    if report.keeps_its_ports:
        say("It is the file that was trained, with new weights, so it takes that one's place.")
    title = f"Agreement with the source on {kind_of_faces} faces, and latency on one thread"
    header = ["runtime", "weights", "MB", "mean cosine", "lowest cosine", "ms a face"]
    print_table(ResultTable(title, header, [trial.cells() for trial in report.trials]))
    tried = {trial.runtime for trial in report.trials}
    untried = [f"{name} (skipped or not installed), " for name in RUNTIMES if name not in tried]
    say(f"Not tried: {''.join(untried)}TensorRT, Core ML and NPUs.")
    if report.spared_layers:
        say(f"int8 leaves {report.spared_layers} layer(s) in fp32, as they bear no rounding.")
    for fp32, int8 in zip(report.trials, report.trials[len(tried) :], strict=False):
        if (ratio := int8.milliseconds / fp32.milliseconds) > 1:
            say(f"warning: on {int8.runtime}, int8 takes {ratio:.2f} times as long as fp32.")


def _print_facts(name: str, facts: Facts) -> None:
    if facts.licence:
        say(licence_line(name, str(facts.licence)))
    lowest = min((entry.far for entry in facts.thresholds), default=0)
    rows = [
        [
            str(entry.set),
            f"{entry.far:g}",
            ("no", "yes")[entry.mirror],
            f"{entry.cosine:.4f}",
            f"{entry.tar:.1%}",
        ]
        for entry in facts.thresholds
        if entry.far == lowest or f"{entry.far:e}".startswith("1")
    ]
    if rows:
        header = ["set", "FAR", "mirror", "cosine", "TAR"]
        print_table(ResultTable("Stored thresholds", header, rows))
    if lowest > PAIR_RATE:
        say(
            f"The strictest of these thresholds may accept {100 * lowest:g}% of the pairs of "
            f"different people. {how_to_calibrate(PAIR_RATE)}"
        )
