"""The commands and their options. It imports no PyTorch, so that --help answers at once."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# The kinds of output, for the rule in outputs.py: these two, or a `Folder`.
FILE, REPORT = "file", "report"
_MODEL = "a run's folder, a checkpoint, published weights, an .onnx file or hf:OWNER/REPO"
_SET = "folders of identities, zips or tars of them, a list file or RecordIO"
_LABELS_FROM = (
    "where a folder or an archive has its people: a depth of folders from 1, 'parent' for each "
    "image's own folder, 'files' for KEY.cls or KEY.json, or the path of a table in it"
)
_ANY_SET = f"{_SET}; also compressed tars or Parquet"
_CALIBRATE = "store the thresholds that the written model has on this verification set"
_DEFAULT = "default: %(default)s"


class Folder(NamedTuple):
    command: str  # its name in the folder's record
    may_be_file: bool = False


def _positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to a billion")
    return int(text)


def _within(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low:g} and {high:g}")
        return float(text)

    return number


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    if "://" in text and not text.startswith("hf:"):
        raise argparse.ArgumentTypeError(f"{text} is a URL. Give a path on this machine")
    return Path(text).expanduser()


def _resolved(text: str) -> Path:
    return _path(text).resolve()


class _Command:
    """`run` is MODULE.FUNCTION in this package. `outputs` has the kind of each that it writes."""

    def __init__(
        self, group: Any, name: str, run: str, summary: str, **outputs: str | Folder
    ) -> None:
        self.parser = group.add_parser(name, help=summary, description=summary)
        self.parser.set_defaults(run=run, outputs=outputs)
        if outputs:
            self.flag("--overwrite", "replace this command's earlier output")

    def add(self, name: str, metavar: str | None, help: str, type: Any = None, **more: Any) -> None:
        self.parser.add_argument(name, metavar=metavar, help=help, type=type, **more)

    def flag(self, name: str, help: str) -> None:
        self.parser.add_argument(name, action="store_true", help=help)

    def takes_model(self, name: str = "model", metavar: str = "MODEL", help: str = _MODEL) -> None:
        self.add(name, metavar, help)
        meaning = "load a model that is built by this class of yours; may be repeated"
        self.add("--allow-code", "MODULE.CLASS", meaning, action="append", default=[])

    def takes_device(self) -> None:
        meaning = "where the model runs; the default, auto, takes a GPU if there is one"
        self.add("--device", None, meaning, choices=("auto", "cpu", "cuda"), default="auto")

    def runs_model(self) -> None:
        self.takes_model()
        self.takes_device()
        self.add("--batch-size", "N", f"images to embed at once; {_DEFAULT}", _positive, default=64)
        self.flag("--no-flip", "do not add the mirror image's embedding")

    def takes_lists(self, labels: bool = True) -> None:
        self.add("--images", "FOLDER", "the folder that a list's paths start in", dest="folder")
        self.add(
            "--path-column", "COLUMN", "a list's column of paths, by header or by number from 1"
        )
        if labels:
            self.add(
                "--label-column",
                "COLUMN",
                "a list's column of labels, by header or by number from 1",
            )
            self.add("--labels-from", "CHOICE", _LABELS_FROM)

    def takes_aligned(self) -> None:
        self.flag("--aligned", "the images are aligned faces, whatever their size")

    def detects(self) -> None:
        self.takes_aligned()
        self.add(
            "--detector",
            "FILE",
            "use this file of the YuNet detector, and do not download it",
            _path,
        )

    def may_detect(self) -> None:
        self.detects()
        self.flag("--detect", "find and align each photograph's main face")
        self.add("--landmarks", "FILE", "align each image by its line `image x1 y1 ... x5 y5`")

    def takes_workers(self) -> None:
        self.add("--workers", "N", "images to work on in parallel; default: one for each core", int)

    def rewrites(self, source: str, destination: str) -> None:
        self.add("source", "SOURCE", source)
        self.add("destination", "DEST", destination, _resolved)
        self.add("--exclude", "FILE", "a list of images and people to leave out")
        self.takes_lists()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="recognition",
        description="Evaluate, use and export face embedding models, and prepare their data.",
        epilog="To train, run train.py or python -m recognition.train.",
    )
    group = parser.add_subparsers(required=True, metavar="COMMAND")
    for add_commands in (_answering, _judging, _converting, _planning):
        add_commands(group)
    summary = "align, merge, split, check, pack, cluster and audit data sets"
    data = group.add_parser("data", help=summary, description=summary)
    data_group = data.add_subparsers(required=True, metavar="COMMAND")
    _rewriting_sets(data_group)
    _sorting_faces(data_group)
    return parser


def _answering(group: Any) -> None:
    summary = "say whether two photographs show one person"
    compare = _Command(group, "compare", "answers.compare", summary)
    summary = "name each face in some photographs"
    identify = _Command(group, "identify", "answers.identify", summary, json=REPORT)
    for command, meaning in (
        (compare, "the share of pairs of two people that may pass; default: 0.001"),
        (identify, "the share of strangers who may get a name; default: 0.01"),
    ):
        command.runs_model()
        command.detects()
        about = "faces above this cosine are one person; by default it is chosen to meet --far"
        command.add("--threshold", "COSINE", about, _within(-1, 1))
        meaning += ", or the lowest that the calibration can prove"
        command.add("--far", "RATE", meaning, _within(1e-9, 0.5))
    compare.add("photos", "PHOTO", "two photographs", nargs=2)
    identify.add("sets", "PHOTO", "photographs", nargs="+")
    meaning = "a folder for each person, a list, or the output of `embed`"
    identify.add("--gallery", "PEOPLE", meaning, required=True)
    identify.add("--gallery-model", "MODEL", "the model that embeds the gallery, or has done so")
    meaning = "enrol no face of lower quality; default: 0.25, unless most faces are below that"
    identify.add("--min-quality", "Q", meaning, _within(0, 1))
    identify.add("--json", "FILE", "write the answers as JSON", _path)
    identify.takes_lists()

    summary = "write an embedding for each image"
    embed = _Command(
        group, "embed", "answers.embed", summary, out=Folder("embed", may_be_file=True)
    )
    embed.runs_model()
    embed.add("sets", "IMAGES", "folders, lists, RecordIO or images", nargs="+")
    meaning = "the file to write the arrays to, or a new folder to get them as .npy files"
    embed.add("--out", "FILE.npz", meaning, _path, required=True)
    embed.takes_lists(labels=False)
    embed.may_detect()


def _judging(group: Any) -> None:
    summary = "measure a model on verification and identification sets"
    command = _Command(
        group, "evaluate", "figures.evaluate", summary, json=REPORT, report=REPORT, table=REPORT
    )
    command.runs_model()
    meaning = "a .bin file, a pair list, folders of identities, IJB or TinyFace; or name=path"
    command.add("sets", "SET", meaning, nargs="*")
    meaning = "another model, as path or name=path, to set against the first; may be repeated"
    command.add("--compare", "MODEL", meaning, action="append", default=[])
    command.flag("--all-pairs", "score every pair of each SET's labelled images")
    command.flag("--one-to-many", "run the 1:N protocol of each IJB folder, in place of its 1:1")
    command.add("--gallery", "LIST", "labelled images to search, or the output of `embed`")
    command.add(
        "--gallery-model",
        "MODEL",
        "another model, which embeds the gallery or the first image of each pair",
    )
    command.add("--probes", "LIST", "labelled images to search for")
    command.add("--json", "FILE", "write every figure as JSON", _path)
    command.add("--report", "FILE", "write an HTML page", _path)
    command.add("--table", "FILE", "write a table of models and sets, as .md, .tex or .csv", _path)
    meaning = "put photographs and names in the report; default: no"
    command.parser.add_argument("--faces", action=argparse.BooleanOptionalAction, help=meaning)
    command.takes_lists()
    command.may_detect()

    summary = "list training runs, with the settings that differ beside the results"
    command = _Command(group, "runs", "figures.list_runs", summary, csv=REPORT, plot=FILE)
    command.add("folders", "FOLDER", "a run, or a folder above runs; or the URL of one", nargs="+")
    command.add("--csv", "FILE.csv", "write the table, with every figure", _path)
    command.add("--plot", "FILE.png", "draw the runs' curves in one picture", _path)


def _converting(group: Any) -> None:
    summary = "save a published model with its preprocessing, thresholds and licence"
    command = _Command(
        group, "import", "models.import_model", summary, dest=Folder("import", may_be_file=True)
    )
    command.parser.epilog = "The network gets (pixel - mean) / std, for pixels from 0 to 255."
    command.takes_model("source", "SOURCE")
    command.add("dest", "DEST", "the folder to write, or an .onnx file for an ONNX model", _path)
    command.add(
        "--color-order",
        None,
        "the order that the network wants; default: its makers'",
        str.lower,
        choices=("rgb", "bgr"),
    )
    for name, use in (("--mean", "are subtracted from"), ("--std", "then divide")):
        meaning = f"the numbers that {use} a pixel's red, green and blue levels (0 to 255)"
        command.add(name, "LEVEL", meaning, float, nargs=3)
    command.add("--calibrate", "SET", f"{_CALIBRATE}; it also settles unknown pixels")
    command.takes_aligned()

    summary = "write a model as ONNX, as a bundle for an app, or as arcface_torch's model.pt"
    command = _Command(
        group, "export", "models.export_model", summary, out=FILE, bundle=Folder("bundle")
    )
    command.takes_model()
    meaning = "the file's format; default: onnx, unless FILE ends in .pt or .pth"
    command.add("--format", None, meaning, choices=("onnx", "arcface-torch"))
    command.add("--out", "FILE", "the file to write", _path)
    command.add("--bundle", "FOLDER", "write the model with all that an app needs", _path)
    command.add(
        "--opset",
        "N",
        "the ONNX opset, from 13 to 21; default: 18, or an ONNX file's own",
        int,
        choices=range(13, 22),
    )
    command.add("--batch", "N", "fix the batch size; default: any", _positive)
    command.flag("--fp16", "store the weights in half the space")
    meaning = "write the file even if this runtime gets it wrong; may be repeated"
    more = {"choices": ("opencv", "openvino"), "action": "append", "default": []}
    command.add("--skip-runtime", None, meaning, None, **more)
    command.add("--int8", "IMAGES", "quantise, with value ranges from these aligned faces")
    command.add("--calibrate", "SET", _CALIBRATE)
    command.takes_aligned()


def _planning(group: Any) -> None:
    summary = "say what a training run will cost, and whether it fits, without starting it"
    command = _Command(group, "plan", "plan.plan", summary, json=REPORT)
    command.add("overrides", "KEY=VALUE", "the run's settings, as for train.py", nargs="*")
    meaning = f"the processes of all hosts together; {_DEFAULT}"
    command.add("--ranks", "N", meaning, _positive, default=1)
    meaning = "a GPU's memory in GiB, or with train.device=cpu a rank's; default: this machine's"
    command.add("--gpu-memory", "GB", meaning, _within(0.001, 1e6))
    command.add("--images", "N", "the set's images; default: read data.root", _positive)
    command.add("--identities", "N", "the set's identities; default: read data.root", _positive)
    meaning = "the images a second of all ranks together, to get the run's time"
    command.add("--speed", "RATE", meaning, _within(0.001, 1e9))
    command.add("--config-name", "FILE", "the settings to start from, as for train.py")
    command.add("--config-dir", "FOLDER", "a folder with more options for the groups", _path)
    command.add("--json", "FILE", "write every figure as JSON", _path)


def _rewriting_sets(group: Any) -> None:
    summary = "say what a set is and what is wrong with it"
    outputs = {"json": REPORT, "contact_sheet": FILE, "write_exclusions": FILE}
    command = _Command(group, "check", "sets.check_set", summary, **outputs)
    command.parser.epilog = "The exit status is 1 if an image is unreadable."
    command.add("path", "PATH", f"{_ANY_SET}; or a .bin or a pair list")
    command.add("--json", "FILE", "save the full report", _resolved)
    command.add("--contact-sheet", "FILE", "save sample faces as .png or .jpg", _resolved)
    meaning = "save unreadable images and duplicates as an exclusion list"
    command.add("--write-exclusions", "FILE", meaning, _resolved)
    command.add("--kind", None, "what PATH is; default: detected", choices=("training", "pairs"))
    command.add("--detector", "FILE", "check with this YuNet that the faces are aligned", _path)
    command.takes_workers()
    command.takes_lists()

    summary = "write a set as InsightFace RecordIO, aligning it if asked"
    command = _Command(group, "pack", "sets.pack_set", summary, destination=Folder("pack"))
    command.rewrites(_ANY_SET, "the folder to write")
    command.may_detect()
    command.add("--size", "PIXELS", "the side to resize or align to", int)
    command.flag("--lossless", "store changed images as PNG instead of JPEG")
    meaning = f"skip and list unreadable images up to this share; {_DEFAULT}"
    command.add("--max-unreadable-share", "SHARE", meaning, float, default=0.01)
    command.takes_workers()

    summary = "divide a set by person, into DEST/train, DEST/validation and DEST/test"
    command = _Command(group, "split", "sets.split_set", summary, destination=Folder("split"))
    command.rewrites(_SET, "the folder to write")
    for name in ("--validation", "--test"):
        meaning = f"the rough share of the people for the {name[2:]} set; {_DEFAULT}"
        command.add(name, "SHARE", meaning, _within(0, 1), default=0.1)
    command.add("--seed", "N", f"the random seed; {_DEFAULT}", int, default=0)
    command.takes_workers()

    summary = "draw a balanced ten-fold verification set"
    command = _Command(group, "pairs", "sets.draw_set", summary, destination=FILE)
    command.rewrites(_SET, "the file to write: a .bin, or with any other suffix a pair list")
    command.add("--pairs", "N", "the number of pairs, a multiple of 20; default: up to 6000", int)
    command.add("--seed", "N", f"the random seed; {_DEFAULT}", int, default=0)


def _sorting_faces(group: Any) -> None:
    summary = "write the same tree of names, with the aligned face of each photograph"
    command = _Command(group, "align", "faces.align_faces", summary, destination=Folder("align"))
    command.parser.epilog = "Run it again to resume it, or after the sources have changed."
    command.add(
        "photos", "PHOTOS", "a folder that has a folder of photographs for each person", _path
    )
    command.add("destination", "DEST", "the folder to write the faces to", _resolved)
    command.takes_model(
        "--model",
        help="among several faces, this model picks the one most like that person's others",
    )
    command.takes_device()
    command.detects()
    command.takes_workers()

    summary = "group unlabelled faces by person, into a training list"
    command = _Command(group, "cluster", "faces.cluster_faces", summary, out=FILE)
    command.runs_model()
    command.add("images", "IMAGES", "a folder, or a list of paths")
    meaning = "the list of paths and labels to write; FILE.html gets the groups' pictures"
    command.add("--out", "FILE.csv", meaning, _path, required=True)
    meaning = "join groups whose mean cosine is above this; default: from stored thresholds"
    command.add("--threshold", "COSINE", meaning, _within(-1, 1))
    command.takes_lists(labels=False)
    command.may_detect()

    summary = "make one clean training set of one or more dirty ones"
    command = _Command(group, "merge", "faces.merge_faces", summary, out=Folder("merge"))
    command.parser.epilog = "Run it again to resume it, or after the sources have changed."
    command.runs_model()
    command.add("sets", "SET", _ANY_SET, nargs="+")
    command.add("--out", "DEST", "the folder to write the packed set to", _resolved, required=True)
    meaning = "test sets, whose people are dropped"
    command.add("--against", "SET", meaning, nargs="+", action="extend", default=[])
    command.add("--decisions", "FILE", "changed rows of DEST/decisions.csv; they are remembered")
    command.takes_lists()
    command.may_detect()

    summary = "rank likely wrong labels, duplicate identities and overlap with test sets"
    command = _Command(group, "audit", "faces.audit_faces", summary, out=Folder("audit"))
    command.runs_model()
    command.add("source", "SOURCE", "a training set")
    meaning = "verification sets whose people should not be trained on"
    command.add("--against", "SET", meaning, nargs="+", action="extend", default=[])
    command.add("--out", "FOLDER", f"the folder to write; {_DEFAULT}", _resolved, default="audit")
    meaning = "exclude images that are this much nearer to another person, and overrule the audit"
    command.add("--margin", "COSINE", meaning, _within(-2, 2))
    meaning = "take two labels above this cosine for one person, and overrule the audit"
    command.add("--same-person", "COSINE", meaning, _within(-1, 1))
    meaning = f"the number of rows in each list, unless more are excluded; {_DEFAULT}"
    command.add("--top", "N", meaning, _positive, default=10_000)
    command.takes_lists()
    command.takes_aligned()
