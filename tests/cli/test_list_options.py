import json

from tests.cli.commands import refusal, succeed
from tests.drawn_faces import write_model, write_people


def test_evaluate_takes_the_folder_and_the_columns_of_its_lists(tmp_path):
    write_model(tmp_path / "model")
    faces = write_people(tmp_path / "far" / "away", range(4), range(2))
    for shot in range(2):
        rows = "".join(f"{n},p{n:03}/{shot}.png,p{n}\n" for n in range(4))
        (tmp_path / f"{shot}.csv").write_text("id,path,who\n" + rows)
    lists = ["--gallery", tmp_path / "0.csv", "--probes", f"ours={tmp_path / '1.csv'}"]
    arguments = ["evaluate", tmp_path / "model", *lists, "--images", faces]
    assert "--label-column" in refusal(*arguments)
    succeed(*arguments, "--label-column", "who", "--json", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["ours"]["rank_1"] == 1
