"""Plant faults in a clean set, and show what each of the judge's limits buys.

Each limit moves a quarter down and a quarter up, while the others stay. Use a set whose people the
model has never seen, and another than the one on which you report figures.
"""

import argparse
import tempfile
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics.cluster import pair_confusion_matrix

from recognition.curation.judging.judge import judge
from recognition.curation.judging.limits import LIMITS, Limits
from recognition.curation.judging.verdicts import Reason
from recognition.curation.store import Store
from recognition.data import open_dataset
from recognition.inference.embedder import Embedder
from recognition.models import open_model

FAULTY_SHARE = 0.1  # of the people or the images, for each kind of fault
COLUMNS = ("wrong pairs", "missed pairs", "dropped", "changed in the clean set")


def with_faults(people: np.ndarray, seed: int) -> np.ndarray:
    """Labels in which some people are split, some are joined, and some images are misfiled."""
    chance, count = np.random.default_rng(seed), people.max() + 1
    split, joined, hosts = chance.permutation(count)[: 3 * int(FAULTY_SHARE * count)].reshape(3, -1)
    labels = people.copy()
    labels[np.isin(people, split) & (chance.random(len(people)) < 0.5)] += count
    for person, host in zip(joined, hosts, strict=True):
        labels[people == person] = host
    is_misfiled = chance.random(len(people)) < FAULTY_SHARE
    labels[is_misfiled] = chance.choice(labels, is_misfiled.sum())
    return np.unique(labels, return_inverse=True)[1]


def pair_errors(people: np.ndarray, found: np.ndarray) -> list[float]:
    """The shares of a label's pairs that are two people, and of a person's that are apart."""
    kept = found >= 0
    (_, wrong), (missed, right) = pair_confusion_matrix(people[kept], found[kept])
    return [wrong / (wrong + right), missed / (missed + right), 1 - kept.mean()]


def figures(
    faces: np.ndarray, people: np.ndarray, nobody: torch.Tensor, limits: Limits, draws: int
) -> list[float]:
    def judged(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        result = judge(faces.copy(), labels, np.zeros(labels.max() + 1, int), nobody, [], limits)
        return result.person, result.reason

    errors = [pair_errors(people, judged(with_faults(people, seed))[0]) for seed in range(draws)]
    return [*np.mean(errors, axis=0), np.mean(judged(people)[1] != Reason.FITS)]


def print_row(title: str, shares: list[float]) -> None:
    print(f"| {title} | {' | '.join(f'{share:.2%}' for share in shares)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("faces", help="a clean set of aligned faces")
    parser.add_argument("--draws", type=int, default=2, help="of faults (default: %(default)s)")
    arguments = parser.parse_args()
    dataset, device = open_dataset(arguments.faces), torch.device("cpu")
    embedder = Embedder(open_model(arguments.model).network_on(device), device, batch_size=16)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder), embedder, "study")
        faces, nobody = np.array(store.embed(dataset)), store.nobody()
    people = np.asarray(dataset.labels)
    print(f"| limits | {' | '.join(COLUMNS)} |\n|{'---|' * (1 + len(COLUMNS))}")
    print_row("no judge", [*pair_errors(people, with_faults(people, 0)), 0])
    print_row("as they are", figures(faces, people, nobody, LIMITS, arguments.draws))
    for field in fields(Limits):
        usual = getattr(LIMITS, field.name)
        for factor in (0.75, 1.25):
            moved = type(usual)(factor * usual)
            limits = replace(LIMITS, **{field.name: moved})
            found = figures(faces, people, nobody, limits, arguments.draws)
            print_row(f"{field.name} = {moved:.3g}", found)


if __name__ == "__main__":
    main()
