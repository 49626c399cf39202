"""What fine-tuning or hardening has gained and lost, also against the old model's gallery.

python scripts/studies/measure_adapting.py OLD NEW... [--pairs SET] [--people SET] [--masked SET]
"""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from degrade_faces import low_resolution
from torch import Tensor

from recognition import load_model, verification_metrics
from recognition.data import open_dataset, open_pair_set
from recognition.data.images import to_tensor
from recognition.evaluation.metrics.roc import Roc
from recognition.evaluation.protocols.all_pairs import all_pairs_outcome
from recognition.evaluation.protocols.pair_verification import pair_cosines
from recognition.inference.embedder import Embedder

FAR = 1e-3


def figures(
    path: str, arguments: argparse.Namespace, old: dict[str, Tensor]
) -> Iterator[tuple[str, float]]:
    """The first model that is measured fills `old`."""
    model, cpu = load_model(path), torch.device("cpu")
    embedder = Embedder(model, cpu, 32)
    if arguments.pairs:
        pairs = open_pair_set(arguments.pairs)
        rows = embedder.unit_embeddings(pairs.images)
        scores = {
            "accuracy": pair_cosines(rows, pairs),
            "old gallery": pair_cosines(rows, pairs, old.setdefault("pairs", rows)),
        }
        if arguments.low_resolution:
            shrunk = map(low_resolution, map(pairs.images.picture, range(len(pairs.images))))
            rows = Embedder(model, cpu, 32, flip=False).embed_here(
                torch.stack([*map(to_tensor, shrunk)])
            )
            scores["low resolution"] = pair_cosines(rows, pairs)
        for name, cosines in scores.items():
            yield name, verification_metrics(cosines, pairs.same).accuracy
    if arguments.people:
        people = open_dataset(arguments.people)
        rows = embedder.unit_embeddings(people)
        for name, firsts in ("rejects", rows), ("old gallery", old.setdefault("people", rows)):
            yield name, 1 - all_pairs_outcome(rows, people.labels, enrolled=firsts).roc.tar_at(FAR)
    if arguments.masked:
        sets = [open_dataset(f"{arguments.masked}/{kind}") for kind in ("masked", "bare")]
        probes, bare = map(embedder.unit_embeddings, sets)
        same = np.equal.outer(*(np.array(found.class_names)[found.labels] for found in sets))
        cosines = (probes @ old.setdefault("bare", bare).T).numpy()
        yield f"rejects of {same.sum()} masked pairs", 1 - Roc(cosines, same).tar_at(FAR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--pairs", help="a verification set")
    parser.add_argument("--low-resolution", action="store_true", help="also with its faces shrunk")
    parser.add_argument("--people", help="a labelled set, scored over all pairs")
    parser.add_argument("--masked", help="a folder that holds the sets masked/ and bare/")
    arguments, old = parser.parse_args(), dict[str, Tensor]()
    for path in arguments.models:
        found = (f"{name} {100 * value:.2f}" for name, value in figures(path, arguments, old))
        print(f"{path}: {', '.join(found)}", flush=True)


if __name__ == "__main__":
    main()
