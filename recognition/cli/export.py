"""`recognition export`."""

import argparse
from typing import Any

from recognition.cli.options import check_output_file, user_path
from recognition.cli.printing import printable
from recognition.errors import InputError


def register(commands: Any) -> None:
    summary = "write a model as ONNX, or as arcface_torch's model.pt"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument(
        "model",
        type=user_path,
        metavar="MODEL",
        help="a run's folder, a checkpoint or an arcface_torch model.pt",
    )
    parser.add_argument(
        "--format",
        choices=("onnx", "arcface-torch"),
        help="default: onnx, unless FILE ends in .pt or .pth",
    )
    parser.add_argument("--out", type=user_path, required=True, metavar="FILE")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from recognition.models.export import export_arcface_torch, export_onnx

    out = arguments.out
    check_output_file(out, arguments.model)
    by_suffix = "arcface-torch" if out.suffix.lower() in (".pt", ".pth") else "onnx"
    if (arguments.format or by_suffix) == "onnx":
        error = export_onnx(arguments.model, out)
        print(printable(f"Wrote {out}. Relative error of onnxruntime against PyTorch: {error:.0e}"))
    elif out.suffix.lower() in (".onnx", ".safetensors", ".json"):
        raise InputError(f"{out} would be mistaken for another format. End its name in .pt")
    else:
        export_arcface_torch(arguments.model, out)
        print(printable(f"Wrote {out}"))
