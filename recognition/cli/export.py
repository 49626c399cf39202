"""`recognition import` and `recognition export`."""

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from recognition.cli.options import (
    MODEL_HELP,
    add_allow_code,
    add_command,
    check_output_file,
    check_writable,
    user_path,
)
from recognition.errors import InputError, check_range
from recognition.files import check_new_folder
from recognition.printing import ResultTable, print_table, say

if TYPE_CHECKING:
    from recognition.models import Facts
    from recognition.models.export import Calibration, OnnxExport

_CALIBRATE_HELP = "store the thresholds that the written model has on this verification set"
# Below this mean cosine to fp32, accuracy is likely to suffer.
_FAITHFUL_COSINE = 0.98


def register(commands: Any) -> None:
    summary = "save a published model with its preprocessing, thresholds and licence"
    epilog = "The network gets (pixel - mean) / std, for pixels from 0 to 255."
    add = add_command(commands, "import", run_import, summary, epilog)
    add("source", metavar="SOURCE", help=MODEL_HELP)
    add("dest", type=user_path, metavar="DEST", help="a new folder; for ONNX, an .onnx file")
    add("--color-order", type=str.lower, choices=("rgb", "bgr"), help="default: the makers'")
    for name in ("--mean", "--std"):
        add(name, type=float, nargs=3, metavar=("R", "G", "B"), help="in levels from 0 to 255")
    add("--calibrate", metavar="SET", help=_CALIBRATE_HELP)
    add_allow_code(add)

    summary = "write a model as ONNX, or as arcface_torch's model.pt"
    add = add_command(commands, "export", run_export, summary)
    add("model", type=user_path, metavar="MODEL", help=MODEL_HELP)
    add(
        "--format",
        choices=("onnx", "arcface-torch"),
        help="default: onnx, unless FILE ends in .pt or .pth",
    )
    add("--out", type=user_path, required=True, metavar="FILE")
    add("--int8", metavar="IMAGES", help="quantise, with value ranges from these aligned faces")
    add("--calibrate", metavar="SET", help=_CALIBRATE_HELP)
    add_allow_code(add)


def run_import(arguments: argparse.Namespace) -> None:
    from recognition.models import open_model
    from recognition.models.export import export_folder, export_onnx

    dest, pixels, calibrate = arguments.dest, _pixels(arguments), _calibration(arguments)
    model = open_model(arguments.source, pixels)
    if model.spec is None:
        check_output_file(dest)
        facts = export_onnx(model, dest, calibrate=calibrate).facts
    else:
        if dest.suffix.lower() in (".onnx", ".pt", ".pth", ".ckpt", ".safetensors"):
            raise InputError(
                f"{dest} is named like a file, but this model is imported as a folder. Name a "
                "folder, or write a file with `recognition export`."
            )
        check_new_folder(dest)
        check_writable(dest)
        facts = export_folder(model, dest.resolve(), calibrate)
    network = model.network
    say(
        f"Wrote {dest}: {model.spec['name'] if model.spec else 'an ONNX network'}, from "
        f"{network.image_size} pixels to {network.embedding_dim} numbers. It converts its input to "
        f"{network.pixels}."
    )
    _print_facts(str(dest), facts)


def run_export(arguments: argparse.Namespace) -> None:
    from recognition.data import open_images
    from recognition.models import open_model
    from recognition.models.export import export_arcface_torch, export_onnx

    out = arguments.out
    check_output_file(out)
    by_suffix = "arcface-torch" if out.suffix.lower() in (".pt", ".pth") else "onnx"
    is_onnx, calibrate = (arguments.format or by_suffix) == "onnx", _calibration(arguments)
    if not is_onnx and out.suffix.lower() in (".onnx", ".safetensors", ".json"):
        raise InputError(f"{out} would be mistaken for another format. End its name in .pt")
    if not is_onnx and arguments.int8 is not None:
        raise InputError("--int8 is only for ONNX. Leave it out, or use --format onnx.")
    images = None if arguments.int8 is None else open_images(arguments.int8)
    model = open_model(arguments.model)
    if is_onnx:
        report = export_onnx(model, out, images, calibrate)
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


def _calibration(arguments: argparse.Namespace) -> "Calibration | None":
    from recognition.evaluation import open_verification_sets
    from recognition.evaluation.calibration import calibrate
    from recognition.evaluation.metrics.roc import FARS, allowed_false_accepts

    if arguments.calibrate is None:
        return None
    ((name, pairs),) = open_verification_sets([arguments.calibrate]).items()
    if not allowed_false_accepts(max(FARS), len(pairs.same) - int(pairs.same.sum())):
        raise InputError(
            f"--calibrate: {arguments.calibrate} has under {1 / max(FARS):.0f} impostor pairs, "
            "too few to measure any false accept rate. Give a larger set."
        )
    return partial(calibrate, name, pairs)


def _print_costs(report: "OnnxExport") -> None:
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
    if not cosines.mean() >= _FAITHFUL_COSINE:
        say("warning: that is a large change. Evaluate this file before you use it.")
    if (ratio := report.milliseconds[1] / report.milliseconds[0]) > 1:
        say(f"warning: int8 is slower than fp32 on this CPU, and takes {ratio:.2f} times as long.")


def _print_facts(name: str, facts: "Facts") -> None:
    from recognition.models.hub import licence_line

    if facts.licence:
        say(licence_line(name, str(facts.licence)))
    rows = [
        [str(own.set), f"{own.far:g}", "yes" if own.mirror else "no", f"{own.cosine:.4f}"]
        for own in facts.thresholds
    ]
    if rows:
        print_table(ResultTable("Stored thresholds", ["set", "FAR", "mirror", "cosine"], rows))
