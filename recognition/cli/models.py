"""`recognition import` and `recognition export`."""

import argparse
from functools import partial
from typing import Any

from recognition.cli.arguments import FILE, FOLDER
from recognition.cli.options import if_larger
from recognition.cli.outputs import check_output, check_outputs
from recognition.data import PairSet, open_images
from recognition.errors import InputError, check_range
from recognition.evaluation import open_verification_sets
from recognition.evaluation.calibration import best_pixels, calibrate
from recognition.evaluation.seen import ADVICE, Lineage
from recognition.models import Facts, open_model
from recognition.models.export import (
    Calibration,
    OnnxExport,
    export_arcface_torch,
    export_folder,
    export_onnx,
)
from recognition.models.hub import licence_line
from recognition.models.onnx.int8 import sample_faces
from recognition.terminal import ResultTable, print_table, say


def import_model(arguments: argparse.Namespace) -> None:
    check_outputs(arguments)
    dest, pixels = arguments.dest, _pixels(arguments)
    pairs = _calibration_set(arguments.calibrate, arguments.source)
    model = open_model(arguments.source, pixels, warn=not pairs)
    check_output(dest, FILE if model.spec is None else FOLDER, arguments)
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
        facts = export_onnx(model, dest, calibrate=calibrate).facts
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
    out = arguments.out
    by_suffix = "arcface-torch" if out.suffix.lower() in (".pt", ".pth") else "onnx"
    is_onnx = (arguments.format or by_suffix) == "onnx"
    if not is_onnx and out.suffix.lower() in (".onnx", ".safetensors", ".json"):
        raise InputError(f"{out} would be mistaken for another format. End its name in .pt")
    if not is_onnx and arguments.int8 is not None:
        raise InputError("--int8 is only for ONNX. Leave it out, or use --format onnx.")
    calibrate = _calibration(_calibration_set(arguments.calibrate, arguments.model), arguments)
    images = None if arguments.int8 is None else open_images(arguments.int8)
    model = open_model(arguments.model)
    if is_onnx:
        size = model.network.image_size
        faces = sample_faces(images, size, if_larger(arguments)) if images else None
        report = export_onnx(model, out, faces, calibrate)
        source = "PyTorch" if model.spec else "its source"
        say(f"Wrote {out}. Relative error of onnxruntime against {source}: {report.error:.0e}")
        _print_costs(report)
        facts = report.facts
    else:
        facts = export_arcface_torch(model, out, calibrate)
        say(f"Wrote {out}")
    if model.facts.thresholds and not facts.thresholds:
        say("The model's thresholds do not hold for int8. --calibrate SET measures new ones.")
    _print_facts(str(out), facts)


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


def _print_costs(report: OnnxExport) -> None:
    rows = [
        ["size, MB", *(f"{size / 1e6:.2f}" for size in report.sizes)],
        ["latency on one thread, ms", *(f"{time:.2f}" for time in report.milliseconds)],
    ]
    title = (
        f"{report.parameters:,} parameters, and {2 * report.multiply_adds / 1e6:,.1f} MFLOPs an "
        f"image ({report.multiply_adds / 1e6:,.1f} M multiply-adds)"
    )
    print_table(ResultTable(title, ["", "fp32", "int8"][: len(rows[0])], rows))
    if (cosines := report.int8_cosines) is None:
        return
    say(
        f"Cosine of int8's embeddings to fp32's, on {len(cosines)} images: mean "
        f"{cosines.mean():.4f}, least {cosines.min():.4f}."
    )
    if (ratio := report.milliseconds[1] / report.milliseconds[0]) > 1:
        say(f"warning: int8 is slower than fp32 on this CPU, and takes {ratio:.2f} times as long.")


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
