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
from ..report import figures, tables
from ..report.sweep import Line, differs, in_order, joined, plot, swept, text, title_of
from ..report.tables import METRICS, Row, by_seed, select
from ..work.edits import PROGRAM
from ..work.results import rename_sources
from ..work.specs import key
from ..work.store import Payload, read_json

SHOWN = ("accuracy", "nll", "auroc", "linear_accuracy", "membership_val")
NAMES = ("experiment", "data", "method", "k", "labels", "members")  # what a line is of
SOURCES = ("--pretrain-data", "--ood", "--image-size", "--train-limit")


def build_parser() -> Parser:
    parser = Parser(usage="%(prog)s compare DIR ... [options]", description=__doc__)
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", type=user_path, help="the --out of a run")
    add("--methods", metavar="NAME", nargs="+", help="only these, with their ensembles")
    add("--metrics", metavar="NAME", nargs="+", help=f"({' '.join(SHOWN)}, and yours)")
    add("--out", metavar="DIR", type=user_path, default="runs/comparison", help="(%(default)s)")
    return parser


def setup_of(piece: Payload, group: str) -> dict[str, Any]:
    """All that a job's numbers may depend on, apart from its seed and what names its lines."""
    stored = {name: tuple(v) if isinstance(v, list) else v for name, v in piece["settings"].items()}
    unused: tuple[str, ...] = (
        ("encoder", "finetune_", "holdout") if "folds" in piece else ("fold_", "same_start")
    )
    unused += ("seeds", "labels", "probe_labels", "folds")  # these have columns of their own
    settings = vars(Settings()) | stored  # version 1.0 had fewer
    setup = {flag(name): value for name, value in settings.items() if not name.startswith(unused)}
    ood, weights = (select(piece.get("given", ()), flag=name) for name in ("--ood", "--weights"))
    setup["--ood"] = tuple(source["name"] for source in ood)
    setup["--pretrain-data"] = (piece["pretrain_data"],) * (piece["pretrain_data"] != piece["data"])
    if "folds" not in piece:
        setup["--weights"] = tuple(f"{file['name']} ({file['contents'][:6]})" for file in weights)
    contents = [piece.get("inputs", group), *(source["contents"] for source in ood)]
    setup["inputs"] = key(contents)[:6]
    return setup


def code_in_words(result: Payload, setup: Payload, codes_seen: dict[str, list]) -> str:
    """The edited files. A second edit of the same files is numbered."""
    words = "original"
    if result.get("code"):
        words = ", ".join(result.get("edited", ())) or "edited"
        # Each call of a program is other code. Only those with the same settings need numbers.
        seen = codes_seen[key([setup, result["method"]]) if words == PROGRAM else words]
        if result["code"] not in seen:
            seen.append(result["code"])
        if result["code"] != seen[0]:
            words += f" ({seen.index(result['code']) + 1})"
    return f"{words}, adopted" if result.get("adopted") else words


def lines_in(folder: Path, versions: dict[str, list]) -> Iterator[Line]:
    if not (paths := sorted(folder.glob("work/results-*/*.json"))):
        raise UserError(
            f"{folder} is not the --out of a run, or no job has finished there. Name each run's "
            "own folder, such as runs/quick-cpu."
        )
    names_in: dict[Path, list] = {}  # a source that was renamed between seeds gets one name
    jobs: dict[str, tuple[Payload, Payload]] = {}
    for path, piece in sorted(((p, read_json(p)) for p in paths), key=lambda x: x[1]["rank"]):
        if "given" in piece:
            rename_sources(piece, names_in.setdefault(path.parent, piece["given"]))
        setup = setup_of(piece, path.parent.name)
        setup["code"] = code_in_words(piece, setup, versions)
        # A job that had the same encoder and numbers under two settings has not used those.
        _, other = jobs.get(
            same := key([piece["encoder"], piece["rows"], setup["code"]]), (0, setup)
        )
        jobs[same] = piece, {name: v for name, v in setup.items() if other.get(name) == v}
    variants: dict[tuple, list[Row]] = defaultdict(list)
    for piece, setup in jobs.values():
        whose = piece["experiment"], piece["data"], piece["settings"]["samples"]
        variants[*whose, ("run", str(folder)), *setup.items()] += piece["rows"]
    for (experiment, data, samples, *pairs), rows in variants.items():
        for index, line in tables.lines_of(rows, samples).items():
            names = experiment, data, *tables.label(index, line)
            yield dict(zip(NAMES, names, strict=True)) | dict(pairs), line


def differing(lines: list[Line]) -> list[str]:
    """The settings that differ within an experiment, and whatever else tells two lines apart."""
    flags = dict.fromkeys(name for cells, _ in lines for name in cells if name.startswith("--"))
    found = [name for name in flags if differs(lines, name, ["experiment"])]
    # An edit or other images must show even beside a setting, or that would get the credit.
    found += ["code"] * differs(lines, "code", ["experiment", "method"])
    found += ["inputs"] * differs(lines, "inputs", ["experiment", "data", *SOURCES])
    return found + ["run"] * differs(lines, "run", [*NAMES, *found])


def main(argv: Sequence[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    folders = {folder.resolve(): folder for folder in args.folders}.values()
    versions: dict[str, list] = defaultdict(list)
    lines = [line for folder in folders for line in lines_in(folder, versions)]
    own = tables.own_metrics([row for _, rows in lines for row in rows])
    args.metrics = args.metrics or [*SHOWN, *own]
    for kind, asked, known in (
        ("metric", args.metrics, [*METRICS, *own]),
        ("method", args.methods or (), [figures.family(cells) for cells, _ in lines]),
    ):
        if strangers := [name for name in asked if name not in known]:
            raise unknown(kind, strangers[0], known)
    lines = [line for line in lines if not args.methods or figures.family(line[0]) in args.methods]
    lines = [line for line in lines if any(row["metric"] in args.metrics for row in line[1])]
    if not lines:
        raise UserError(f"these runs have none of the metrics {', '.join(args.metrics)}.")

    settings = differing(lines)
    first_seen = [*dict.fromkeys(joined(cells, NAMES) for cells, _ in lines)]
    lines.sort(key=lambda line: in_order(line[0], settings))  # the next sort keeps this among ties
    lines.sort(key=lambda line: first_seen.index(joined(line[0], NAMES)))
    columns = tables.columns_of([row for _, rows in lines for row in rows], args.metrics)
    across, names = swept(lines, settings), [*NAMES, *settings]
    headings = [name.removeprefix("--") for name in names]
    table = [[*headings, "seeds", *(tables.heading(*column, columns) for column in columns)]]
    for cells, rows in lines:
        numbers = (tables.cell(select(rows, metric=m, ood=ood), (m, ood)) for m, ood in columns)
        table.append([*(text(cells.get(n)) for n in names), str(len(by_seed(rows))), *numbers])
    table = tables.without_empty_columns(table)
    print(*tables.align(table, text_columns=3), sep="\n")
    print("Values are means over the seeds, with standard errors where there are several.")

    draw = partial(plot, lines=lines, across=across, names=names, columns=columns)
    files: Payload = {"comparison.csv": as_csv(map(as_text, line) for line in table)}
    for kind in "png", "pdf":
        files[f"comparison.{kind}"] = figures.render(draw, title_of(lines, across), kind)
    publish(args.out, files)
    print(f"Wrote {', '.join(files)} to {args.out}")
    return 0
