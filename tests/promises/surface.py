"""What users' programs can rely on, as {promise: value}.

To record a release: python -m tests.promises.surface tests/fixtures/releases/COMMIT.jsonl
"""

import argparse
import inspect
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import recognition
from recognition import train
from recognition.benchmark import __main__ as benchmark
from recognition.cli import main as cli
from recognition.config import flattened, settings_that_must_match
from recognition.training.run_folder import default_output_dir
from tests.cli.commands import succeed
from tests.drawn_faces import write_people
from tests.training.runs import ROOT, metrics, run, settings

METHODS = ("forward", "observe", "penalty", "step")
SCRIPTS = ("evaluate.py", "check_gpu.sh", "slurm.sbatch", "kubernetes.yaml")


def exported_names():
    found = {}
    for name in recognition.__all__:
        exported = getattr(recognition, name)
        found |= {name: True} if name == "InputError" else signature(name, exported)
        for method in (own for own in METHODS if hasattr(exported, own)):
            found |= signature(f"{name}.{method}", getattr(exported, method))
    return found


def signature(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    found = {f"{name} needs": [own.name for own in parameters if own.default is own.empty]}
    for place, own in enumerate(parameters):
        position = "by name" if own.kind is own.KEYWORD_ONLY else f"at {place}"
        default = "" if own.default is own.empty else f", default {own.default!r}"
        found[f"{name}({own.name})"] = position + default
    return found


def commands():
    return {
        **arguments("recognition", cli._parser()),
        **arguments("train.py", train._parser()),
        **arguments("benchmark", benchmark._parser()),
        **{f"scripts/{name}": (ROOT / "scripts" / name).is_file() for name in SCRIPTS},
    }


def arguments(command, parser):
    found = {f"{command} needs": sum(action.required for action in parser._actions)}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= arguments(f"{command} {name}", subparser)
            continue
        for flag in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            found[f"{command} {flag}"] = f"takes {action.nargs}, default {action.default}"
            found |= {f"{command} {flag} {choice}": True for choice in action.choices or ()}
    return found


def recipes():
    """Every option's values where they are not the defaults, and its default folder."""

    def composed(*overrides):
        config = train.compose_config([*overrides, "data.root=faces"])
        folder = default_output_dir(config.name, settings_that_must_match(config))
        return flattened(asdict(config)) | {"default folder": folder.as_posix()}

    defaults = composed()
    found = {f"by default {key}": value for key, value in defaults.items()}
    for path in sorted(train.config_folder().glob("*/*.yaml")):
        option = f"{path.parent.name}={path.stem}"
        values = composed(option)
        found |= {f"{option} {k}": v for k, v in values.items() if (k, v) not in defaults.items()}
    return found


def outputs():
    """The files of a run, and the keys of the JSON that commands write."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        faces, model = write_people(folder / "faces", range(12), range(4)), folder / "run"
        run(settings(faces, model, f"eval.sets=[{faces}]", "train.max_steps=2"))
        found = {f"a run has {path.name}": True for path in model.glob("[!.]*")}
        found |= {f"metrics.jsonl has {key}": True for key in metrics(model)[-1]}
        identify = ["--gallery", faces, "--probes", f"probes={faces}"]
        for title, command in {
            "evaluate": ["evaluate", model, faces, "--compare", f"other={model}", *identify],
            "data check": ["data", "check", faces],
            "data check of pairs": ["data", "check", faces, "--kind", "pairs"],
        }.items():
            succeed(*command, "--json", folder / f"{title}.json")
            written = json.loads((folder / f"{title}.json").read_text())
            found |= {f"{title} --json has {key}": True for key in flattened(written)}
    return found


SECTIONS = {own.__name__: own for own in (exported_names, commands, recipes, outputs)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        lines = [
            json.dumps([name, *promise])
            for name, section in SECTIONS.items()
            for promise in section().items()
        ]
    Path(sys.argv[1]).write_text("\n".join(lines) + "\n")
