import itertools

import tqdm

from recognition.terminal import ResultTable, print_table, progress


def test_a_table_lines_up_and_keeps_names_as_text(capsys):
    rows = [["[red]:smile:", "1"], ["西田", "2"], ["\x1b[2J\n", "3" * 300]]
    print_table(ResultTable("Title", ["name", "n"], rows))
    assert capsys.readouterr().out.splitlines() == [
        "",
        "Title",
        "  name           n",
        "  [red]:smile:   1",
        "  西田           2",
        "  \\x1b[2J\\n      " + "3" * 300,
    ]


def test_progress_in_a_log_is_a_whole_line_now_and_then(capsys, monkeypatch):
    with progress("Quick", 100) as bar:
        bar.update(100)
    assert not capsys.readouterr().err
    monkeypatch.setattr(tqdm.std, "time", itertools.count().__next__)
    with progress("Slow", 100) as bar:
        for _ in range(100):
            bar.update()
    shown = capsys.readouterr().err
    assert "\r" not in shown
    assert 2 <= len(shown.splitlines()) <= 6
    assert all(line.startswith("Slow") for line in shown.splitlines())
