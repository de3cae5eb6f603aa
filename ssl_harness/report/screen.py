"""The last screen of a run: every method's scores, and then the answers. The report opens alike."""

import textwrap

from .answers import HEADING, Answer, Findings
from .page import Page
from .tables import (
    Row,
    align,
    by_seed,
    distinct,
    one_line,
    select,
    share_of,
    show,
    without_empty_columns,
)

WIDTH = 100  # of the console
COLUMNS = "frozen", "fine-tuned", "averaged"


def last_screen(findings: list[Findings], found: list[Answer], caveats: list[str]) -> list[str]:
    """`caveats` are sentences that a reader must know, and stand under the scores."""
    legend = one_line(" ".join(legend_of(findings, found) + caveats))
    lines = [*align(scores_of(findings, "== Test accuracy in % ==")), *textwrap.wrap(legend, WIDTH)]
    if not found:
        return lines
    comparisons = [cells for answer in found for cells in answer.cells]
    aligned = iter(align([["== Answers ==", *HEADING[1:]], *comparisons]))
    lines.append(next(aligned))
    for question, cells, notes, _ in found:
        lines += [one_line(question), *(next(aligned) for _ in cells)]
        lines += [f"  {line}" for line in textwrap.wrap(one_line(" ".join(notes)), WIDTH - 2)]
    return lines


def write_top(
    page: Page, findings: list[Findings], found: list[Answer], caveats: list[str]
) -> None:
    page.heading("Scores and answers")
    page.table(scores_of(findings, "test accuracy in %"))
    page.paragraph(" ".join(legend_of(findings, found) + caveats))
    for question, cells, notes, _ in found:
        page.heading(question, level=3)
        page.table([HEADING, *cells])
        if notes:
            page.paragraph(" ".join(notes))


def scores_of(findings: list[Findings], corner: str) -> list[list[str]]:
    """A line for each method, data set and k, from the first experiment that has run it."""
    has_several_sets = len({f.rows[0]["data"] for f in findings}) > 1
    lines: dict[str, list[str]] = {}
    for f in findings:
        where = [f.rows[0]["data"]] if has_several_sets else []
        where += [f"{f.rows[0]['folds']} folds"] if f.has_folds else []
        for method in f.names:
            name = ", ".join(["Random (untrained)" if method == "Random" else method, *where])
            cells = [show_seeds(rows) for rows in rows_in_each_column(f, method)]
            if any(cells):
                lines.setdefault(name, [name, *cells])
    return without_empty_columns([[corner, *COLUMNS], *lines.values()])


def rows_in_each_column(f: Findings, method: str) -> list[list[Row]]:
    """With folds, a single score is the mean over the k networks, and their probes are averaged."""
    frozen = select(f.rows, **f.keys_of(method, "linear_accuracy"))
    tuned = select(f.rows, **f.keys_of(method, "accuracy"))
    if tuned and tuned[0]["members"] > 1:  # EnsembleBYOL has no single network
        return [frozen, [], tuned]
    metric = "linear_accuracy" if f.has_folds else "accuracy"
    return [frozen, tuned, select(f.rows, **f.keys_of(f"{method} ENS", metric))]


def show_seeds(rows: list[Row]) -> str:
    return show("accuracy", by_seed(rows).values()) if rows else ""


def legend_of(findings: list[Findings], found: list[Answer]) -> list[str]:
    """What the columns and the ± mean."""
    labels = "all labels"
    if any(f.has_folds for f in findings):
        is_alone = all(f.has_folds for f in findings)
        labels = "its training folds' labels" if is_alone else "all labels (or its training folds')"
    sentences = [f"Frozen: a linear classifier on {labels}."]

    tuned = (share_of(f.labels, select(f.rows, labels=f.labels)) for f in findings if f.labels)
    if shares := " or ".join(dict.fromkeys(tuned)):
        sentences.append(f"Fine-tuned: the whole network, on {shares} of the labels.")

    everything = {over for answer in found for over in answer.intervals_over}
    seeds = sorted(over for over in everything if over.endswith("seeds"))
    if len(seeds) < len(everything):
        sentences.append("± is a 95% interval, which one seed leaves too narrow.")
    elif any(len(distinct(f.rows, "seed")) > 1 for f in findings):
        sentences.append(f"± is a 95% interval over {' or '.join(seeds) or 'the seeds'}.")
    return sentences
