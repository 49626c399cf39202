"""Write the manual's reference tables from the descriptions that stand beside the definitions.

python scripts/write_reference.py

A page asks for a table with the two lines `<!-- generated: NAME -->` and `<!-- end -->`. Only what
lies between them is replaced. tests/test_manual.py checks that the pages are current.
"""

import argparse
import ast
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from recognition.cli.arguments import make_parser
from recognition.config import OPTIMIZERS, SCHEDULES, Config, must_match
from recognition.data import Augmentation
from recognition.jobs.command import _parser as training_parser
from recognition.jobs.schemas import defaults_of

ROOT = Path(__file__).parents[1]
_REGION = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.S)
_KINDS_OF_SECTION = {"optimizer": OPTIMIZERS.values(), "schedule": SCHEDULES.values()}
# `must_match` passes over these and all of `data`, as a run compares what they select instead.
_SAME_CONTENT = {
    *("data.root", "data.exclude", "data.images", "data.labels_from"),
    *("data.path_column", "data.label_column", "teacher.model", "teacher.data"),
}
_FREE_IN_DATA = {"data.workers", "data.cache", "data.max_unreadable_share", "data.aligned"}
_KEY_COLUMNS = ("key", "default", "on resuming", "meaning")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def sentence(text: str) -> str:
    """Help texts and comments begin in lower case, and have no full stop."""
    return text[:1].upper() + text[1:] + ("" if text.endswith(".") or not text else ".")


def as_typed(value: Any) -> str:
    """A value as it is written in an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def descriptions(kind: type) -> dict[str, str]:
    """The text under each field of a dataclass and of its bases, or else the comment beside it."""
    found = {}
    for base in filter(is_dataclass, reversed(kind.__mro__)):
        source = textwrap.dedent(inspect.getsource(base))
        (definition,) = ast.parse(source).body
        assert isinstance(definition, ast.ClassDef)
        for node, following in pairwise([*definition.body, None]):
            if not isinstance(node, ast.AnnAssign):
                continue
            name = ast.unparse(node.target)
            if isinstance(following, ast.Expr):
                found[name] = ast.literal_eval(following.value)
            elif comment := source.splitlines()[node.lineno - 1].partition("  # ")[2]:
                found[name] = sentence(comment)
    return found


def on_resuming(key: str) -> str:
    if key in _SAME_CONTENT:
        return "same content"
    is_fixed = key not in _FREE_IN_DATA if key.startswith("data.") else must_match({key: None})
    return "fixed" if is_fixed else "free"


def key_rows(prefix: str, kinds: Iterable[type]) -> list[Sequence[str]]:
    rows: dict[str, Sequence[str]] = {}
    for kind in kinds:
        described, defaults = descriptions(kind), defaults_of(kind)
        for field in fields(kind):
            key, default = prefix + field.name, defaults[field.name]
            if is_dataclass(field.type) or key in rows:
                continue
            if field.name not in described:
                raise SystemExit(f"{key} has no description. Write one under its definition.")
            shown = f"`{as_typed(default)}`"
            if default == "???" or (prefix and field.name == "name"):
                shown = "by [group](#groups)"
            elif default in (None, []) or isinstance(default, dict):
                shown = ""
            rows[key] = f"`{key}`", shown, on_resuming(key), described[field.name]
    return list(rows.values())


def keys() -> str:
    parts = [f"### Top-level keys\n\n{table(_KEY_COLUMNS, key_rows('', [Config]))}"]
    for field in fields(Config):
        kind: Any = Augmentation if field.name == "augmentation" else field.type
        if is_dataclass(kind):
            kinds: Any = _KINDS_OF_SECTION.get(field.name, [kind])
            rows = key_rows(f"{field.name}.", kinds)
            parts.append(f"### Keys of `{field.name}`\n\n{table(_KEY_COLUMNS, rows)}")
    return "\n".join(parts)


def option_files(group: str) -> list[Path]:
    """With iresnet18 before iresnet100."""
    files = (ROOT / "configs" / group).glob("*.yaml")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda at: at[0].zfill(6), file.stem))


def commented_lines(file: Path) -> Iterator[tuple[str, str]]:
    """The key that each line of a YAML file starts with, and the comment above that line."""
    comment: list[str] = []
    for line in file.read_text("utf-8").splitlines():
        if not line.startswith("#"):
            yield line.partition(":")[0], " ".join(comment)
            comment = []
        elif not re.match(r"# (@package|torchrun|sbatch|python) ", line):
            comment.append(line.removeprefix("# "))


def option_row(file: Path, is_default: bool) -> Sequence[str]:
    _, about = next(commented_lines(file))
    name = f"`{file.stem}`" + (" (default)" if is_default else "")
    if file.parent.name == "experiment":
        return name, about
    values = yaml.safe_load(file.read_text("utf-8"))
    shown = [key for key in values if key not in ("defaults", "name", "type")]
    return name, about, ", ".join(f"`{key}={as_typed(values[key])}`" for key in shown)


def groups() -> str:
    listed = yaml.safe_load((ROOT / "configs" / "train.yaml").read_text("utf-8"))["defaults"]
    chosen = [entry for entry in listed if isinstance(entry, dict)]
    defaults = {group: option for entry in chosen for group, option in entry.items()}
    parts = []
    for group in sorted(folder.name for folder in (ROOT / "configs").glob("*/")):
        rows = [option_row(file, file.stem == defaults.get(group)) for file in option_files(group)]
        header = (f"`{group}=`", "about", "its keys and their values")[: len(rows[0])]
        parts.append(f"### Options of `{group}`\n\n{table(header, rows)}")
        if group in ("backbone", "margin"):
            parts.append(table(("key", "in", "meaning"), commented_keys(group)))
    return "\n".join(parts)


def commented_keys(group: str) -> list[Sequence[str]]:
    """These groups have no dataclass, so the comments in their files describe their keys."""
    files, options = option_files(group), dict[tuple[str, str], list[str]]()
    for file in files:
        for key, comment in list(commented_lines(file))[1:]:
            if comment:
                options.setdefault((key, comment), []).append(f"`{file.stem}`")
    in_order = [key for key, _ in options]  # A comment may refer to the key before it.
    described = sorted(options.items(), key=lambda item: in_order.index(item[0][0]))
    return [
        (f"`{group}.{key}`", "all" if len(names) == len(files) else ", ".join(names), comment)
        for (key, comment), names in described
    ]


def leaf_parsers(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    above = [own for own in parser._actions if isinstance(own, argparse._SubParsersAction)]
    if not above:
        yield parser
    for action in above:
        for below in action.choices.values():
            yield from leaf_parsers(below)


def spelling(action: argparse.Action) -> str:
    value = "|".join(map(str, action.choices or ())) or str(action.metavar)
    if action.metavar:
        value = str(action.metavar)
    if isinstance(action.nargs, int):
        value = " ".join([value] * action.nargs)
    forms = {"+": f"{value}...", "*": f"[{value}...]", "?": f"[{value}]"}
    return f"{', '.join(action.option_strings)} {forms.get(str(action.nargs), value)}".strip()


def command(parser: argparse.ArgumentParser) -> str:
    actions = [action for action in parser._actions if action.dest != "help"]
    actions.sort(key=lambda action: not action.required and bool(action.option_strings))
    needed = [spelling(own) for own in actions if own.required or not own.option_strings]
    rows = []
    for action in actions:
        if not action.help:
            raise SystemExit(f"{parser.prog} has no help for {action.dest}. Write one.")
        rows.append((f"`{spelling(action)}`", sentence(action.help % vars(action))))
    about = sentence(parser.description or "")
    if parser.epilog and "\n" not in parser.epilog:  # That of train.py lists the groups.
        about += f" {parser.epilog}"
    usage = " ".join([parser.prog, *needed, "[OPTIONS]"])
    return f"## {parser.prog}\n\n{about}\n\n`{usage}`\n\n{table(('argument', 'meaning'), rows)}"


def commands() -> str:
    return "\n".join(map(command, [training_parser(), *leaf_parsers(make_parser())]))


TABLES: dict[str, Callable[[], str]] = {"groups": groups, "keys": keys, "commands": commands}


def brought_up_to_date(text: str) -> str:
    return _REGION.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", text)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page in sorted(ROOT.glob("docs/*.md")):
        text = page.read_text("utf-8")
        if (current := brought_up_to_date(text)) != text:
            page.write_text(current, "utf-8")
            print(f"Wrote {page.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
