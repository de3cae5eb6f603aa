"""One table and one plot of several runs, with a column for each setting that differs.

Every set of settings that has run in a DIR is included, and not only the last.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError, unknown
from ..files import as_csv, as_text, publish
from ..options.cli import Parser, user_path
from ..options.settings import Settings, flag
from ..report import differences, figures, sweep, tables
from ..report.answers import is_ours
from ..report.sweep import Line, differs, in_order
from ..report.tables import METRICS, by_seed, select
from ..work import migration
from ..work.edits import SHIPPED
from ..work.results import labelled_rows, latest_of_each, read_results
from ..work.specs import key
from ..work.store import Payload

SHOWN = ("accuracy", "nll", "auroc", "linear_accuracy", "membership_val")
NAMES = ("experiment", "data", "method", "k", "labels", "members")  # what a line is of
SOURCES = ("--pretrain-data", "--ood", "--image-size", "--train-limit")


def build_parser() -> Parser:
    parser = Parser(usage="%(prog)s compare DIR ... [options]", description=__doc__)
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", type=user_path, help="the --out of a run")
    add("--methods", metavar="NAME", nargs="+", help="only these, with their ensembles")
    add("--baseline", metavar="NAME", help="also list each line's difference from this method")
    add("--metrics", metavar="NAME", nargs="+", help=f"({' '.join(SHOWN)}, and yours)")
    add("--out", metavar="DIR", type=user_path, default="runs/comparison", help="(%(default)s)")
    return parser


def main(argv: Sequence[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    folders = {folder.resolve(): folder for folder in args.folders}.values()
    versions: dict[str, str] | None = {} if len(folders) > 1 else None
    lines = [line for folder in folders for line in lines_in(folder, versions)]
    lines, metrics = chosen(lines, args.methods, args.metrics)

    settings = differing(lines)
    first_seen = [*dict.fromkeys(sweep.name_of(line, NAMES) for line in lines)]
    lines.sort(key=lambda line: in_order(line, settings))  # the next sort keeps this among ties
    lines.sort(key=lambda line: first_seen.index(sweep.name_of(line, NAMES)))
    names, columns = [*NAMES, *settings], tables.columns_of(sweep.rows_of(lines), metrics)
    table = table_of(lines, names, columns)
    print(*tables.align(table, text_columns=3), sep="\n")
    print("Values are means over the seeds, with 95% intervals where there are several.")
    if "code" in settings:
        print("The folder code/ of each run has the changes of each version of the code.")

    across = sweep.swept(lines, settings)
    plot = partial(sweep.plot, lines=lines, across=across, names=names, columns=columns)
    files: Payload = {"comparison.csv": as_csv(map(as_text, cells) for cells in table)}
    if args.baseline:
        table = against(args.baseline, lines, names, columns)
        print("", *tables.align(table, text_columns=3), sep="\n")
        print("Each difference is taken within the seeds that both have, with a 95% interval.")
        lines_of_file = ([*map(as_text, cells[:-5]), *cells[-5:]] for cells in table)  # or numbers
        files["differences.csv"] = as_csv(lines_of_file)
    for kind, content in figures.render(plot, sweep.title_of(lines, across)).items():
        files[f"comparison.{kind}"] = content
    publish(args.out, files)
    print(f"Wrote {', '.join(files)} to {args.out}")


def lines_in(folder: Path, versions: dict[str, str] | None) -> Iterator[Line]:
    """Jobs that differ only in their seeds make one line.

    Each folder numbers its own versions of the code. With several, `versions` gathers their names.
    """
    jobs: dict[str, tuple[Payload, Payload]] = {}
    for result in results_in(folder):
        if result["code"] and versions is not None:
            name = versions.setdefault(key(result["code"]), f"{result['version']} in {folder}")
            result["label"] = result["label"].replace(result["version"], name, 1)
        setup = setup_of(result) | {"code": result["label"]}
        # A job that had the same encoder and numbers under two settings has not used those.
        # Edited code trains one of our methods again for any setting, so there the numbers decide.
        is_retrained = result["code"] and is_ours(result["method"])
        encoder = "" if is_retrained else result["encoder"]
        outcome = key([encoder, result["rows"], setup["code"]])
        if outcome in jobs:
            _, other = jobs[outcome]
            setup = {name: value for name, value in setup.items() if other.get(name) == value}
        jobs[outcome] = result, setup

    by_setup: dict[tuple, list[Payload]] = defaultdict(list)
    for result, setup in jobs.values():
        section = result["experiment"], result["data"], result["settings"]["samples"]
        by_setup[*section, ("run", str(folder)), *setup.items()].append(result)
    for (experiment, data, samples, *setup_items), results in by_setup.items():
        rows = [row for result in results for row in labelled_rows(result)]
        curves = [curve for result in results for curve in result["curves"]]
        for index, line in tables.lines_of(rows, samples).items():
            names = experiment, data, *tables.label(index, line)
            cells = dict(zip(NAMES, names, strict=True)) | dict(setup_items)
            own = select(curves, method=index.method, folds=index.folds)
            yield Line(cells, line, own + select(curves, kind="twins"))


def results_in(folder: Path) -> list[Payload]:
    groups = sorted(folder.glob("work/results-*"))
    results = [result for group in groups for result in latest_of_each(read_results(group))]
    if not results:
        raise UserError(
            f"{folder} is not the --out of a run, or no job has finished there. Name each run's "
            "own folder, such as runs/quick-cpu."
        )
    results = [result for result in results if not migration.is_scored_again(result, results)]
    return sorted(results, key=lambda result: result["rank"])


def setup_of(result: Payload) -> dict[str, Any]:
    """All that a job's numbers may depend on, apart from its seed and what names its lines."""
    has_folds = "folds" in result
    unused = ["encoder", "finetune_", "holdout"] if has_folds else ["fold_", "same_start"]
    unused += ["seeds", "labels", "probe_labels", "folds"]  # these have columns of their own
    setup = {}
    for name, value in (vars(Settings()) | result["settings"]).items():  # its code may lack some
        if not name.startswith(tuple(unused)) or name not in SHIPPED["settings"].split():
            setup[flag(name)] = tuple(value) if isinstance(value, list) else value
    ood = select(result.get("given", ()), flag="--ood")
    setup["--ood"] = tuple(source["name"] for source in ood)
    is_separate = result["pretrain_data"] != result["data"]
    setup["--pretrain-data"] = (result["pretrain_data"],) if is_separate else ()
    if not has_folds:
        weights = select(result.get("given", ()), flag="--weights")
        setup["--weights"] = tuple(f"{file['name']} ({file['contents'][:6]})" for file in weights)
    setup["inputs"] = key(
        [result.get("inputs", result["path"].parent.name), *(each["contents"] for each in ood)]
    )[:6]
    return setup


def chosen(lines: list[Line], methods: Any, metrics: Any) -> tuple[list[Line], list[str]]:
    """The lines that have one of the methods and one of the metrics, and those metrics."""
    own = tables.own_metrics(sweep.rows_of(lines))
    metrics, families = metrics or [*SHOWN, *own], [figures.family(line.cells) for line in lines]
    for name in metrics:
        if name not in [*METRICS, *own]:
            raise unknown("metric", name, [*METRICS, *own])
    for name in methods or ():
        if name not in families:
            raise unknown("method", name, families)
    lines = [line for line in lines if figures.family(line.cells) in (methods or families)]
    lines = [line for line in lines if any(row["metric"] in metrics for row in line.rows)]
    if not lines:
        raise UserError(f"these runs have none of the metrics {', '.join(metrics)}.")
    return lines, metrics


def differing(lines: list[Line]) -> list[str]:
    """The settings that differ within an experiment, and whatever else tells two lines apart."""
    flags = dict.fromkeys(name for line in lines for name in line.cells if name.startswith("--"))
    found = [name for name in flags if differs(lines, name, ["experiment"])]
    # An edit or other images must show even beside a setting, or that would get the credit.
    if differs(lines, "code", ["experiment"]):
        found.append("code")
    if differs(lines, "inputs", ["experiment", "data", *SOURCES]):
        found.append("inputs")
    if differs(lines, "run", [*NAMES, *found]):
        found.append("run")
    return found


def table_of(lines: list[Line], names: list[str], columns: list) -> list[list[str]]:
    headings = [name.removeprefix("--") for name in names]
    table = [[*headings, "seeds", *(tables.heading(column, columns) for column in columns)]]
    for cells, rows, _ in lines:
        texts = [sweep.text(cells.get(name)) for name in names]
        table.append([*texts, str(len(by_seed(rows))), *(tables.cell(rows, c) for c in columns)])
    return tables.without_empty_columns(table)


def against(baseline: str, lines: list[Line], names: list[str], columns: list) -> list[list[str]]:
    methods = [line.cells["method"] for line in lines]
    if baseline not in methods:
        raise unknown("--baseline", baseline, methods)
    table = differences.table_of(lines, baseline, names, columns)
    if len(table) < 2:
        raise UserError(f"no other method has run on the images and the seeds of {baseline}.")
    return table
