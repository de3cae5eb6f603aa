"""Tables, figures and sentences, and names that must stay text."""

import base64
import csv
import re
from html.parser import HTMLParser

import pytest
import torch
from helpers import pictures, write_npz
from matplotlib.figure import Figure
from PIL import Image

from ssl_harness.export import pictures as drawings
from ssl_harness.report import figures, galleries
from ssl_harness.report.differences import contrast_table
from ssl_harness.report.page import LOOK_FOR, Page
from ssl_harness.report.tables import build_table


def rows_of(method, by_seed, metric="linear_accuracy", **keys):
    where = {"experiment": "crosssiam", "data": "cifar10", "method": method, "metric": metric}
    return [
        where | {"folds": 2, "members": 1, "seed": seed, "fold": fold, "value": value} | keys
        for seed, folds in enumerate(by_seed)
        for fold, value in enumerate(folds)
    ]


def test_the_interval_is_over_seeds_and_not_over_folds():
    rows = rows_of("CrossSiam", [(0.3, 0.5), (0.5, 0.5), (0.7, 0.5)])
    assert build_table("linear", rows, 4, False).cells[1:] == [["CrossSiam", "2", "50.0 ± 24.8"]]


def test_differences_are_taken_within_a_seed():
    rows = rows_of("CrossSiam", [[0.41], [0.62], [0.83]]) + rows_of(
        "ParaSiam", [[0.4], [0.6], [0.8]]
    )
    assert contrast_table([("CrossSiam", "ParaSiam")], rows, [], 4).cells[1][-1] == "+2.0 ± 2.5"
    rows = [row | {"code": row["method"].lower()} for row in rows]
    table = contrast_table([("CrossSiam", "ParaSiam")], rows, [], 4)
    assert table.cells[1][-1] == "crosssiam - parasiam"


def test_a_published_number_is_labelled_and_needs_the_papers_data():
    cells = build_table("linear", rows_of("CrossSiam", [[0.5]]), 4, True).cells
    assert cells[1:] == [["CrossSiam", "2", "50.0"], ["  published", "", "91.2"]]
    assert len(build_table("linear", rows_of("CrossSiam", [[0.5]], data="toy"), 4, True).cells) == 2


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
    table = build_table("linear", rows_of("a|<b>\nc", [[0.5]]), 4, False)
    (page := Page()).table(table.cells)
    lines = page.files({})["report.md"].decode().splitlines()
    assert lines[2] == r"| a\|&lt;b&gt; c | 2 | 50.0 |"


class Html(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


@pytest.mark.slow
def test_every_figure_is_drawn_once_with_its_sentence_and_the_html_stands_alone(run, tmp_path):
    name = "$^^$ 猫 ' onload='<i>&amp;"
    data = write_npz(tmp_path / f"{name}.npz", classes=["$^$", "<script>", "猫"])
    line = "scale-model leakage semi-supervised ensemble-size crosssiam p2 --folds 2 --labels 1"
    run(f"{line} --explore 0.5 --methods BBYOL CrossSiam --data", data, draw=True)
    report, page = (run.out / "report.md").read_text("utf-8"), Html(run.out / "report.html")
    links = re.findall(r"\]\((figures/.*?)\)", report)
    assert len({*links}) == len(links) == len(LOOK_FOR) == len(figures.FIGURES) + 3
    opening = ["probes", "neighbours", "diversity", "leakage"]
    assert all(kind in link for kind, link in zip(opening, links, strict=False))
    assert report.index(links[3]) < report.index("| method")
    for link in links:
        with Image.open(run.out / link) as image:
            assert image.convert("L").entropy() > 0.2
        assert (run.out / link).with_suffix(".pdf").read_bytes().startswith(b"%PDF")

    embedded = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    for text, link in zip(embedded, links, strict=True):  # the user's own images are only linked
        encoded = base64.b64encode((run.out / link).read_bytes()).decode()
        is_private = link[8:-4] in ("neighbours", "pairs", "certainty")
        assert text == (link if is_private else f"data:image/png;base64,{encoded}")
    assert str(tmp_path) not in "".join(page.text)
    assert {*LOOK_FOR.values(), f"leakage on {name}"} <= {*page.text}
    assert not {tag for tag, _ in page.tags} & {"script", "i", "link", "a"}
    assert not any("onload" in attributes for _, attributes in page.tags)
    assert any("'<script>' 16" in text for text in page.text)


@pytest.mark.parametrize(
    "line",
    [
        "scale-model --methods Random",
        "scale-model --methods EnsembleBYOL",
        "scale-model --methods BYOL EnsembleBYOL --finetune-rates 0.01 0.1",  # one has no probe
        "scale-model --methods BYOL --samples 1",
        "scale-model --methods BBYOL --widths 2 1",
    ],
)
@pytest.mark.slow
def test_a_part_of_an_experiment_draws_what_it_can(run, monkeypatch, line):
    for module, slow in (galleries, "pairs"), (drawings, "certainty"), (drawings, "neighbours"):
        monkeypatch.setattr(module, slow, lambda *_, **__: None)
    run(line, draw=True)
    drawn = " ".join(path.name for path in run.out.glob("figures/*"))
    assert ("diversity" in drawn) == ("Random" not in line and "--samples" not in line)
    assert "entropy" in drawn


def test_tables_and_settings_are_folded_away_and_no_note_is_repeated_or_about_absent_rows(run):
    run("ensemble-size ood --methods BBYOL")
    for name, table in ("report.md", "| --- |"), ("report.html", "<table>"):
        text = (run.out / name).read_text("utf-8")
        shown = re.sub("<details>.*?</details>", "", text, flags=re.DOTALL)
        assert "--cycle-epochs" in text and "--cycle-epochs" not in shown
        assert table in shown and "ECE" not in shown and "Step-matched" not in text
    printed = " ".join(run.printed.split())
    assert printed.count("no reproduction") == printed.count("For both, lower is better") == 1


def test_a_mosaic_keeps_each_image_in_its_place_and_frames_only_the_marked_ones():
    pixels = torch.arange(6, dtype=torch.uint8).view(2, 3, 1, 1, 1).expand(2, 3, 8, 8, 3)
    picture = drawings.mosaic(pixels, torch.arange(6).view(2, 3) == 4)
    assert picture[5::11, 5::11, 0].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert picture[::11, ::11, 0].tolist() == [[255, 255, 255], [255, 0, 255]]


@pytest.fixture
def drawn(run):
    """Runs a command, and returns its charts by their titles."""

    def command(*words):
        charts = {}

        def keep(plot, title):
            if plot.func.__module__ == figures.__name__:
                plot(charts.setdefault(title.split(":")[0], Figure()))
            return {"png": b""}

        run.render = keep
        run(*words, draw=True)
        return charts

    return command


def test_a_method_has_one_colour_in_all_figures_and_its_ensemble_is_shown(drawn):
    charts = drawn("p1 ensemble-size --methods BYOL BBYOL BSimCLR")
    colours = {}
    for ax in (ax for chart in charts.values() for ax in chart.axes):
        for handle, name in zip(*ax.get_legend_handles_labels(), strict=True):
            if name in ("BYOL", "BBYOL", "BSimCLR"):
                line = handle[0] if isinstance(handle, tuple) else handle
                colours.setdefault(name, []).append(line.get_color())
    assert all(len(found) > 2 and len({*found}) == 1 for found in colours.values())
    assert len({found[0] for found in colours.values()}) == 3
    tuned = charts["Accuracy against the number of labels"].axes[1]
    stars = [line for line in tuned.lines if line.get_marker() == "*" and len(line.get_xdata())]
    assert [star.get_color() for star in stars] == [found[0] for found in colours.values()]


def test_each_of_many_foreign_sets_gets_a_row_of_its_own(drawn, tmp_path):
    sets = [write_npz(tmp_path / f"set{i}.npz", seed=i + 1) for i in range(15)]
    chart = drawn("p1 --methods BBYOL", "--ood", *sets)["Test images and foreign ones"]
    assert chart.get_figheight() > 0.5 * 16 and len(chart.axes[0].get_yticks()) == 16
    assert all(len(ax.texts) == 15 and "\n" not in ax.get_title() for ax in chart.axes)


def test_a_questions_remarks_follow_its_own_table(run):
    write_npz(run.data, x_test=pictures(60, seed=2)[0], y_test=pictures(60)[1])
    run("p1 --methods BYOL BBYOL", "Step-matched SGD")
    parts = (run.out / "report.md").read_text("utf-8").split("\n### ")
    (part,) = [part for part in parts if "but no noise." in part]
    assert part.startswith("Does the paper's sampler")
