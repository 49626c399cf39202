"""Arguments and set-up that the commands which run a model share."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recognition.cli.outputs import check_outputs

if TYPE_CHECKING:
    from recognition.inference.embedder import Embedder
    from recognition.models import OpenedModel

MODEL_HELP = "a run's folder, a checkpoint, published weights, an .onnx file or hf:OWNER/REPO"
DEVICES = ("auto", "cpu", "cuda")


def add_command(
    commands: Any, name: str, run: Any, summary: str, epilog: str = "", **outputs: str
) -> Any:
    """Returns the new command's `add_argument`. `outputs` has the kind of each that it writes."""
    parser = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
    parser.set_defaults(run=partial(_run_allowing_code, run), outputs=outputs)
    if outputs:
        parser.add_argument("--overwrite", action="store_true", help="replace outputs that exist")
    return parser.add_argument


def _run_allowing_code(run: Any, arguments: argparse.Namespace) -> Any:
    if not getattr(arguments, "allow_code", None):
        return run(arguments)
    from recognition.backbones import allowing_code

    with allowing_code(arguments.allow_code):
        return run(arguments)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to a billion")
    return int(text)


def number_within(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low:g} and {high:g}")
        return float(text)

    return number


def user_path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    if "://" in text and not text.startswith("hf:"):
        raise argparse.ArgumentTypeError(f"{text} is a URL. Give a path on this machine")
    return Path(text).expanduser()


def add_inference_options(add: Any) -> None:
    add("--device", choices=DEVICES, default="auto")
    # Abbreviations that --detect would make ambiguous.
    add("--d", "--de", dest="device", choices=DEVICES, default="auto", help=argparse.SUPPRESS)
    add("--batch-size", type=positive_integer, default=64, metavar="N", help="default: 64")
    add("--no-flip", action="store_true", help="do not add the mirror image's embedding")
    add_allow_code(add)


def add_allow_code(add: Any) -> None:
    meaning = "load a model that is built by this class of yours; may be repeated"
    add("--allow-code", action="append", default=[], metavar="MODULE.CLASS", help=meaning)


def add_list_options(add: Any, labels: bool = True) -> None:
    add("--images", dest="folder", metavar="FOLDER", help="the folder that a list's paths start in")
    add("--path-column", metavar="COLUMN", help="a list's paths, by header or by number from 1")
    if labels:
        add("--label-column", metavar="COLUMN", help="likewise, its identities")


def list_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """As `open_dataset` and `open_images` take them."""
    columns = {name: value for name, value in vars(arguments).items() if name.endswith("_column")}
    return {"images": arguments.folder, **columns}


def if_larger(arguments: argparse.Namespace) -> str | None:
    """How to tell this command what an image is that may be a whole photograph."""
    if arguments.aligned:
        return None
    how = (
        "Give --detect or --landmarks" if "detect" in arguments else "Run `recognition data align`"
    )
    return f"{how} to align the faces. If they are aligned already, give --aligned."


def embedder_for(model: "OpenedModel", arguments: argparse.Namespace) -> "Embedder":
    from recognition.distributed import choose_device
    from recognition.inference.embedder import Embedder

    device, flip = choose_device(arguments.device), not arguments.no_flip
    network = model.network.to(device)
    advice = if_larger(arguments)
    size = arguments.batch_size
    return Embedder(network, device, size, flip, show_progress=True, if_larger=advice)


@contextmanager
def on_all_ranks(arguments: argparse.Namespace) -> Iterator[None]:
    """Join torchrun's processes, if any. Only the first writes, and all hear if it cannot."""
    from recognition.distributed import choose_device, failing_together, process_group, rank

    with process_group(choose_device(arguments.device)):
        with failing_together():
            if rank() == 0:
                check_outputs(arguments)
        yield
