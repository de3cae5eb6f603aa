"""Tables, and names that must stay text."""

import csv

from helpers import write_npz

from ssl_harness import progress
from ssl_harness.report.tables import align, build_table, contrast_table


def rows_of(method, by_seed, metric="linear_accuracy", **keys):
    where = {"experiment": "crosssiam", "data": "cifar10", "method": method, "metric": metric}
    return [
        where | {"folds": 2, "members": 1, "seed": seed, "fold": fold, "value": value} | keys
        for seed, folds in enumerate(by_seed)
        for fold, value in enumerate(folds)
    ]


def test_the_standard_error_is_over_seeds_and_not_over_folds():
    rows = rows_of("CrossSiam", [(0.3, 0.5), (0.5, 0.5), (0.7, 0.5)])
    assert build_table("linear", rows, 4, False).cells[1:] == [["CrossSiam", "2", "50.0 ± 5.8"]]


def test_differences_are_taken_within_a_seed():
    rows = rows_of("CrossSiam", [[0.41], [0.62], [0.83]]) + rows_of(
        "ParaSiam", [[0.4], [0.6], [0.8]]
    )
    assert contrast_table([("CrossSiam", "ParaSiam")], rows, 4).cells[1][-1] == "+2.0 ± 0.6"


def test_a_published_number_is_labelled_and_needs_the_papers_data():
    cells = build_table("linear", rows_of("CrossSiam", [[0.5]]), 4, True).cells
    assert cells[1:] == [["CrossSiam", "2", "50.0"], ["  published", "", "91.2"]]
    assert len(build_table("linear", rows_of("CrossSiam", [[0.5]], data="toy"), 4, True).cells) == 2


def test_columns_line_up_around_wide_characters():
    assert align([["猫猫", "1"], ["cat", "22"]]) == ["猫猫   1", "cat   22"]


def test_names_stay_text_in_markdown_and_in_a_spreadsheet(run, tmp_path):
    data = write_npz(tmp_path / "$a_b$ [c].npz", classes=["=1+1", 'a,"b"|<b>', "猫"])
    run("p1 --methods Random --data", data, "--ood", data)
    report = (run.out / "report.md").read_text("utf-8")
    assert r"## p1 on \$a\_b\$ \[c\]" in report and "$a_b$" not in report
    assert "published" not in report
    with open(run.out / "predictions.csv", encoding="utf-8-sig", newline="") as file:
        labels = {line["label"] for line in csv.DictReader(file)}
    assert labels == {"'=1+1", 'a,"b"|<b>', "猫", ""}


def test_no_name_adds_a_cell_or_a_tag():
    table = build_table("linear", rows_of("a|<b>\nc", [[0.5]]), 4, False).markdown()
    assert table.splitlines()[2] == r"| a\|&lt;b&gt; c | 2 | 50.0 |"


def test_progress_in_a_log_is_a_few_plain_lines(monkeypatch, capsys):
    clock = iter(range(10**5))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    assert sum(1 for _ in progress.progress(range(3600), "training", 3600)) == 3600
    lines = capsys.readouterr().err.split("\n")
    assert lines[0] == "  training: 1%, 59:40 left" and len(lines) < 30
