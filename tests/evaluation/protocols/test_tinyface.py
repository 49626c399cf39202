import json

import numpy as np
import pytest
from scipy.io import savemat

from tests.cli.commands import refusal, succeed
from tests.drawn_faces import draw, naive_features, unit, write_model


@pytest.mark.parametrize("images", ["tinyface/Testing_Set", "aligned_pad_0.1_pad_high"])
def test_probes_are_ranked_against_images(tmp_path, images):
    model, lists, features = write_model(tmp_path / "model"), tmp_path / "tinyface/Testing_Set", []
    people = {
        "Probe": np.arange(24) % 8,
        "Gallery_Match": np.arange(32) % 8,
        "Gallery_Distractor": np.arange(100, 110),
    }
    lists.mkdir(parents=True)
    for (folder, ids), key in zip(people.items(), ("probe", "gallery", None), strict=True):
        (tmp_path / images / folder).mkdir(parents=True)
        names = [f"{len(ids) - number}.png" for number in range(len(ids))]
        pictures = [draw(person, 100 * len(features) + n, 2.5) for n, person in enumerate(ids)]
        for name, picture in zip(names, pictures, strict=True):
            picture.save(tmp_path / images / folder / name)
        features.append(unit(naive_features(model, pictures)))
        if key:
            columns = {f"{key}_set": np.array(names, object), f"{key}_ids": ids.astype(float)}
            savemat(lists / f"{folder.lower()}_img_ID_pairs.mat", columns, oned_as="column")
    probes, *gallery = people.values()
    order = np.argsort(-features[0] @ np.concatenate(features[1:]).T)
    ranks = 1 + (np.concatenate(gallery)[order] == probes[:, None]).argmax(1)
    assert ranks.min() == 1 < 10 < ranks.max()

    command = ["evaluate", model, f"tiny={(tmp_path / images).parent}"]
    succeed(*command, "--json", tmp_path / "out.json")
    found = json.loads((tmp_path / "out.json").read_text())["tiny"]
    for k in (1, 5, 10, 20):
        assert found[f"rank_{k}"] == np.mean(ranks <= k)
    (lists / "probe_img_ID_pairs.mat").write_text("cut")
    assert "probe_img_ID_pairs.mat is missing, or lacks" in refusal(*command)
