"""Random sequences of the writing commands, among a user's own files and edits."""

import csv
import random
import shutil
from pathlib import Path

import pytest

from recognition.data import open_dataset
from tests.cli.commands import command, succeed
from tests.drawn_faces import TINY, write_model, write_people
from tests.models.weights import ONLY_ONNXRUNTIME

FOLDERS = ("a", "b", "a/train", "faces", "merged", "packed")
FOLDER_COMMANDS = (
    "data pack faces OUT",
    "data split faces OUT --test .3 --validation .3 --seed 3",
    "data align faces OUT --aligned",
    "data align OUT faces --aligned",
    "data audit model faces --out OUT",
    "data merge model faces --out OUT",
    "embed model faces --out OUT",
    "import model OUT",
    f"export model.onnx {' '.join(ONLY_ONNXRUNTIME)} --bundle OUT",
)
FILE_COMMANDS = (
    "data check faces --json OUT/report.json",
    "data check faces --write-exclusions OUT/exclusions.txt",
    "data pairs faces OUT/pairs.bin",
    "data cluster model faces --threshold .5 --out OUT/people.csv",
    "evaluate model faces --table OUT/paper.tex",
    "embed model faces --out OUT/all.npz",
)
TEMPTING_NAMES = (
    *("README.md", "checks/1.png", "train/notes.txt", "test/property", "property", "paper.tex"),
    *("review.html", "exclusions.txt", "landmarks.txt", "model.json", "norms.npy", "report.json"),
)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    write_model(folder / "model", TINY | {"embedding_dim": 256, "width": 16}, images=256)
    succeed("export", folder / "model", "--out", folder / "model.onnx", *ONLY_ONNXRUNTIME)
    write_people(folder / "faces", range(12), range(4))
    return folder


def visible_files():
    paths = (path for path in Path().rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in paths if ".merge" not in path.parts}


@pytest.mark.parametrize("seed", range(4))
def test_no_file_of_the_users_ever_changes(stock, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(shutil.copytree(stock, tmp_path / "here"))
    chance, mine, successes = random.Random(seed), visible_files(), 0
    for step in range(45):
        out, roll = chance.choice(FOLDERS[:3] * 3 + FOLDERS), chance.random()
        if roll < 0.25:
            written = sorted(visible_files().keys() - mine.keys())
            path = Path(out, chance.choice(TEMPTING_NAMES))
            path = chance.choice(written) if written and roll < 0.12 else path
            if path.parts[0] != "faces" and not any(above.is_file() for above in path.parents):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(mine.setdefault(path, f"my work of step {step}".encode()))
            continue
        line = chance.choice(FILE_COMMANDS if roll > 0.75 else FOLDER_COMMANDS)
        words, overwrite = line.replace("OUT", out).split(), chance.random() < 0.6
        result = command(*words, *["--overwrite"] * overwrite)
        successes += result.status == 0
        if overwrite and line in FILE_COMMANDS and result.status == 0:
            mine.pop(Path(words[-1]), None)  # The user named this very file, to replace it.
        now = visible_files()
        assert {path: now.get(path) for path in mine} == mine, words
    assert successes >= 5


class Merging:
    """Each person has pictures of their own, so a picture's bytes say which it is."""

    def __init__(self, chance):
        self.chance, self.wishes, self.tables, self.away = chance, {}, [], []
        self.newcomers = iter(range(100, 200))
        self.pack()
        self.merge()

    def pack(self):
        succeed("data", "pack", "faces", "packed", "--overwrite")

    def add_person(self):
        person = next(self.newcomers)
        write_people(Path("faces"), {f"a{person}": person}, range(4))

    def add_namesake(self):
        write_people(
            Path("more"), {f"p{self.chance.randrange(12):03}": next(self.newcomers)}, range(6)
        )

    def take_away_or_bring_back(self):
        if self.away:
            Path("away", name := self.away.pop()).rename(Path("faces", name))
        else:
            Path("away").mkdir(exist_ok=True)
            self.away.append(name := f"p{self.chance.randrange(6):03}")
            Path("faces", name).rename(Path("away", name))

    def edit(self):
        """In any table that the merge has ever written, of an image that has no edit yet."""
        rows, pictures = self.chance.choice(self.tables)
        free = [
            n
            for n, row in enumerate(rows)
            if row["label"] < "p006" and pictures[n] not in self.wishes
        ]
        number = self.chance.choice(free)
        other = self.chance.choice(
            [n for n, row in enumerate(rows) if row["label"] >= "p006" and row["set"] == "packed"]
        )
        change = self.chance.choice([{"action": "drop"}, {"identity": rows[other]["identity"]}])
        self.wishes[pictures[number]] = pictures[other] if "identity" in change else None
        with Path("changes.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | change if n == number else row for n, row in enumerate(rows))
        self.merge("--decisions", "changes.csv")

    def merge(self, *options):
        sets = ["packed", *["more"] * Path("more").exists()]
        words = ["data", "merge", "model", *sets, "--out", "merged", *options]
        if self.chance.random() < 0.5 or command(*words).status:
            succeed(*words, "--overwrite")
        source, merged = open_dataset(sets), open_dataset("merged")
        pictures = list(map(source.encoded, range(len(source))))
        with Path("merged/decisions.csv").open(encoding="utf-8-sig", newline="") as file:
            self.tables.append((list(csv.DictReader(file)), pictures))
        found = {merged.encoded(i): label for i, label in enumerate(merged.labels.tolist())}
        true_person = dict(zip(pictures, source.labels.tolist(), strict=True))
        for picture in pictures:
            if picture not in self.wishes:
                fellows = (
                    own for own in found if found[own] == found[picture] and own not in self.wishes
                )
                assert {true_person[own] for own in fellows} == {true_person[picture]}
            elif self.wishes[picture] is None:
                assert picture not in found
            else:
                assert found[picture] == found[self.wishes[picture]]


@pytest.mark.parametrize("seed", range(4))
def test_no_edit_is_lost_or_lands_on_another_image(stock, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(shutil.copytree(stock, tmp_path / "here"))
    chance = random.Random(seed)
    job = Merging(chance)
    steps = [job.edit, job.edit, job.merge, job.pack, job.pack, job.add_person, job.add_namesake]
    for _ in range(40):
        chance.choice([*steps, job.take_away_or_bring_back])()
    job.merge()
    assert len(job.wishes) >= 3
