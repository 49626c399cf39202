"""`recognition export`."""

import argparse
from typing import Any

from recognition.cli.options import add_command, check_output_file, user_path
from recognition.errors import InputError
from recognition.printing import say


def register(commands: Any) -> None:
    summary = "write a model as ONNX, or as arcface_torch's model.pt"
    add = add_command(commands, "export", run, summary)
    add(
        "model",
        type=user_path,
        metavar="MODEL",
        help="a run's folder, a checkpoint or an arcface_torch model.pt",
    )
    add(
        "--format",
        choices=("onnx", "arcface-torch"),
        help="default: onnx, unless FILE ends in .pt or .pth",
    )
    add("--out", type=user_path, required=True, metavar="FILE")


def run(arguments: argparse.Namespace) -> None:
    from recognition.models.export import export_arcface_torch, export_onnx

    out = arguments.out
    check_output_file(out, arguments.model)
    by_suffix = "arcface-torch" if out.suffix.lower() in (".pt", ".pth") else "onnx"
    if (arguments.format or by_suffix) == "onnx":
        error = export_onnx(arguments.model, out)
        say(f"Wrote {out}. Relative error of onnxruntime against PyTorch: {error:.0e}")
    elif out.suffix.lower() in (".onnx", ".safetensors", ".json"):
        raise InputError(f"{out} would be mistaken for another format. End its name in .pt")
    else:
        export_arcface_torch(arguments.model, out)
        say(f"Wrote {out}")
