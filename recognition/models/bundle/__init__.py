"""What lies beside a bundle's graph: its module, its test pictures and its card."""

import json
import re
from pathlib import Path

import jinja2
import yaml  # type: ignore[import-untyped]
from PIL import Image

from recognition.data import ALIGNMENT_TEMPLATE, normalize_images
from recognition.models.description import Facts
from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.proof import Trial, drawn_faces

_HUB_LICENCE = re.compile(r"mit|(apache|bsd|cc|[al]?gpl|mpl)[a-z0-9.-]+")


def complete_bundle(graph: Path, trials: list[Trial]) -> None:
    model, here = OnnxModel(graph), Path(__file__).parent
    graph.with_name("recognizer.py").write_bytes((here / "recognizer.py").read_bytes())
    _write_checks(graph.with_name("checks"), model)
    templates = jinja2.Environment(finalize=_as_text, trim_blocks=True)
    templates.filters["counted"] = lambda number: f"{number:,}" if number else "-"
    card = templates.from_string((here / "card.md").read_text("utf-8"))
    text = card.render(model=model, trials=trials, facts=model.facts)
    graph.with_name("README.md").write_text(f"---\n{_header(model.facts)}---\n\n{text}", "utf-8")


def _write_checks(folder: Path, model: OnnxModel) -> None:
    """The last picture is turned, to check a port's alignment."""
    folder.mkdir()
    size, checks = model.image_size, []
    turned = (ALIGNMENT_TEMPLATE[:, ::-1] * [1, -1] * size / 112 + [0, size - 1]).round(2).tolist()
    for number, face in enumerate(faces := drawn_faces(size), start=1):
        landmarks = turned if number == len(faces) else None
        picture = Image.fromarray(face.permute(1, 2, 0).numpy()).rotate(90 if landmarks else 0)
        picture.save(folder / f"{number}.png")
        embedding = model(normalize_images(face[None]))[0].double().round(decimals=7).tolist()
        checks.append({"picture": f"{number}.png", "landmarks": landmarks, "embedding": embedding})
    (folder / "expected.json").write_text(json.dumps(checks) + "\n")


def _header(facts: Facts) -> str:
    header: dict[str, object] = {"library_name": "onnx", "tags": ["face-recognition"]}
    if facts.licence and _HUB_LICENCE.fullmatch(facts.licence):
        header["license"] = facts.licence
    elif facts.licence:
        name = re.sub(r"[^a-z0-9.]+", "-", facts.licence.lower().replace(";", " and"))
        header |= {"license": "other", "license_name": name, "license_link": "README.md"}
    return yaml.safe_dump(header)


def _as_text(value: object) -> str:
    """So that no name of a set, a file or a licence is read as Markdown or HTML."""
    return re.sub(r"[^\w .,;/%-]|\b_|_\b", lambda found: f"&#{ord(found[0])};", str(value))
