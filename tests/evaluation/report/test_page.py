import json

import pytest

from recognition.runs.results import training_curves
from tests.browser import in_chromium, needs_chromium
from tests.cli.commands import succeed
from tests.drawn_faces import write_model, write_people

MODEL, SET, GROUP = "<b>$x^$ &amp; co", "<i>set", "<u>group"
PERSON = "\"><img src=x onerror=alert(1)><script>'"
PROBE = """
const texts = (query) => all(query).map((element) => element.innerText);
return {
  title: page.title,
  tags: all("*").map((element) => element.localName),
  headings: texts("h2"), cells: texts("th, td"), captions: texts("figcaption"),
  images: all("figure img").map((image) => [image.alt, image.naturalWidth, image.src.slice(0, 5)]),
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
};"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_model(folder / "run" / "model")
    records = [{"step": 0, f"eval/{SET}/accuracy": 0.6, "train/data_share": 0.1}]
    records += [{"step": step, "train/loss": 9 / step} for step in range(1, 4)]
    lines = [*map(json.dumps, records), '{"step": 4, "train/loss": NaN}', '{"step": 5, "tra']
    (folder / "run" / "metrics.jsonl").write_text("\n".join(lines))
    names = [f"{PERSON}{person}" for person in range(10)]
    write_people(folder, {name: person for person, name in enumerate(names)}, range(2), noise=1.0)
    quoted = [name.replace('"', '""') for name in names]
    rows = [
        f'"{quoted[n]}/0.png","{quoted[n - step]}/1.png",{1 - step},{GROUP}\n'
        for n in range(10)
        for step in (0, 1)
    ]
    (folder / "pairs.csv").write_text("path1,path2,same,group\n" + "".join(rows))
    return folder


def write_report(folder, out, *options):
    arguments = [f"{MODEL}={folder / 'run'}", f"{SET}={folder / 'pairs.csv'}", "--report", out]
    succeed("evaluate", *arguments, *options)
    return out.read_text()


@needs_chromium
def test_a_browser_shows_every_picture_and_names_as_text(folder, tmp_path):
    write_report(folder, tmp_path / "report.html", "--json", tmp_path / "figures.json", "--faces")
    page = in_chromium(tmp_path / "report.html", PROBE)
    assert page["title"] == f"Evaluation of {MODEL}"
    assert page["headings"] == [SET, "Training", f"Hardest pairs of {SET}"]
    assert not {"b", "i", "u", "script", "link"} & set(page["tags"])
    assert {MODEL, GROUP, "set too small"} <= set(page["cells"])
    accuracy = json.loads((tmp_path / "figures.json").read_text())[SET]["accuracy"]
    assert page["cells"][page["cells"].index("Accuracy") + 1].startswith(f"{100 * accuracy:.2f} [")

    # The one accuracy that was logged makes no chart.
    assert page["captions"][:4] == [alt for alt, _, _ in page["images"][:4]]
    assert [page["captions"][n] for n in (0, 1, 3)] == ["ROC", f"Scores of {MODEL}", "train/loss"]
    assert all(width > 0 and source == "data:" for _, width, source in page["images"])
    assert [alt[: len(PERSON)] for alt, _, _ in page["images"][4:]] == [PERSON] * 32
    assert all(caption.count(PERSON) == 2 for caption in page["captions"][4:])
    assert not page["overflows"]


def test_faces_can_be_left_out(folder, tmp_path):
    page = write_report(folder, tmp_path / "report.html", "--no-faces")
    assert (page.count("<img"), page.count("image/png")) == (4, 4)
    assert "onerror" not in page


def test_curves_come_from_the_run_around_a_model(folder, caplog):
    expected = {"train/loss": [(1, 9), (2, 4.5), (3, 3)], f"eval/{SET}/accuracy": [(0, 0.6)]}
    (folder / "run" / "checkpoints" / "step-00000002").mkdir(parents=True)
    for path in ("run", "run/model", "run/model/model.json", "run/checkpoints/step-00000002"):
        assert training_curves(folder / path) == expected
    assert training_curves(folder) == {}
    assert "1 line(s), such as line 6" in caplog.text
