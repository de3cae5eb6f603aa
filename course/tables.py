"""The tables of the course's studies: each row's numbers over the seeds, and their differences."""

import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import ood
from ssl_harness.report.tables import align

Findings = Iterator[tuple[str, dict[str, float]]]  # a row's name, and its numbers
Table = dict[str, dict[str, list[float]]]  # a row's name -> each number's name -> one for each seed


def mean_of(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def tabulate(study: Callable[[int], Findings], seeds: Iterable[int]) -> Table:
    """Run the study once for each seed, and gather its numbers."""
    table: Table = defaultdict(lambda: defaultdict(list))
    for seed in seeds:
        for name, numbers in study(seed):
            print(f"seed {seed}: {name} is done", file=sys.stderr)
            for metric, value in numbers.items():
                table[name][metric].append(value)
    return table


def show(table: Table) -> None:
    """Means with their 95% intervals, in columns."""

    def cell(metric: str, values: list[float]) -> str:
        (mean, margin), digits = ood.mean_and_margin(values), 2 if "%" in metric else 4
        return f"{mean:.{digits}f}" + f" +- {margin:.{digits}f}" * (len(values) > 1)

    metrics = [*dict.fromkeys(metric for row in table.values() for metric in row)]
    lines = [
        [n, *(cell(m, row[m]) if m in row else "" for m in metrics)] for n, row in table.items()
    ]
    print(*align([["", *metrics], *lines]), sep="\n")


def differences(table: Table, controls: list[tuple[str, str]]) -> Table:
    """Rows share each seed's start, views and labels, so we subtract within a seed first.

    Beside the given pairs of a row and its control, each CrossSiam is set against its ParaSiam.
    """
    siamese = [(name, re.sub("all images|CrossSiam", "ParaSiam", name)) for name in table]
    found: Table = defaultdict(dict)
    for name, control in *siamese, *controls:
        if name != control and {name, control} <= table.keys():
            for metric in (metric for metric in table[name] if metric in table[control]):
                pairs = zip(table[name][metric], table[control][metric], strict=True)
                found[f"({name}) - ({control})"][metric] = [a - b for a, b in pairs]
    return found
