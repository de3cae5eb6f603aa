"""One table and one plot of several runs, with a column for each setting that differs.

Every set of settings that has run in a DIR is included, and not only the last.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from ..errors import UserError, unknown
from ..files import as_csv, as_text, publish
from ..options.cli import Parser, user_path
from ..options.settings import Settings, flag
from ..report import figures, tables
from ..report.results import rename
from ..report.tables import METRICS, Row, by_seed, mean_and_error, one_line, select
from ..work.specs import key
from ..work.store import Payload, read_json

SHOWN = ("accuracy", "nll", "auroc", "linear_accuracy", "membership_val")
NAMES = ("experiment", "data", "method", "k", "labels", "members")  # what a line is of
SOURCES = ("--pretrain-data", "--ood", "--image-size", "--train-limit")
Line = tuple[dict[str, Any], list[Row]]  # its cells by column, and its rows of results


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


def in_words(piece: Payload, versions: list[tuple]) -> str:
    """The edited files. A second edit of the same files is numbered, by the `versions` so far."""
    files, code = ", ".join(piece.get("edited", ())) or "edited", piece.get("code")
    versions += [(files, code)] * ((files, code) not in versions)
    number = (
        [other for same, other in versions if other and same == files].index(code) if code else 0
    )
    words = files + f" ({number + 1})" * bool(number) if code else "original"
    return words + ", adopted" * piece.get("adopted", False)


def lines_in(folder: Path, versions: list[tuple]) -> Iterator[Line]:
    if not (paths := sorted(folder.glob("work/results-*/*.json"))):
        raise UserError(
            f"{folder} is not the --out of a run, or no job has finished there. Name each run's "
            "own folder, such as runs/quick-cpu."
        )
    names_in: dict[Path, list] = {}  # a source that was renamed between seeds gets one name
    jobs: dict[str, tuple[Payload, Payload]] = {}
    for path, piece in sorted(((p, read_json(p)) for p in paths), key=lambda x: x[1]["rank"]):
        if "given" in piece:
            rename(piece, names_in.setdefault(path.parent, piece["given"]))
        setup = setup_of(piece, path.parent.name) | {"code": in_words(piece, versions)}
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


def differs(lines: list[Line], name: str, among: Sequence[str]) -> bool:
    """Do any two lines that agree in the columns `among` differ in this one?"""
    groups = tables.grouped((cells for cells, _ in lines), *among).values()
    return any(len({cells.get(name) for cells in group} - {None}) > 1 for group in groups)


def differing(lines: list[Line]) -> list[str]:
    """The settings that differ within an experiment, and whatever else tells two lines apart."""
    flags = dict.fromkeys(name for cells, _ in lines for name in cells if name.startswith("--"))
    found = [name for name in flags if differs(lines, name, ["experiment"])]
    # An edit or other images must show even beside a setting, or that would get the credit.
    found += ["code"] * differs(lines, "code", ["experiment", "method"])
    found += ["inputs"] * differs(lines, "inputs", ["experiment", "data", *SOURCES])
    return found + ["run"] * differs(lines, "run", [*NAMES, *found])


def text(value: Any) -> str:
    values = (value or ["none"]) if isinstance(value, tuple) else ["" if value is None else value]
    return " ".join(f"{v:g}" if isinstance(v, float) else str(v) for v in values)


def in_order(cells: dict[str, Any], names: Sequence[str]) -> list[tuple]:
    """A key that sorts numbers as numbers."""
    values = [cells.get(name) for name in names]
    return [(v, "") if isinstance(v, int | float) else (0, text(v).rjust(4)) for v in values]


def swept(lines: list[Line], settings: list[str]) -> str:
    """What goes along the axis: the setting with the most values, or else whatever varies."""

    def count(name: str) -> int:
        return len({cells.get(name) for cells, _ in lines} - {None, ""})

    flags = sorted((name for name in settings if name.startswith("--")), key=count, reverse=True)
    return next((name for name in (*flags, *settings, "labels", "k") if count(name) > 1), "method")


def points_of(lines: list[Line], across: str, metric: str, ood: str | None) -> list[tuple]:
    """For each line with this metric: its x, its mean, and half of its 95% interval."""
    factor, points = tables.about(metric)[1][0], []
    for cells, rows in lines:
        if values := by_seed(select(rows, metric=metric, ood=ood)).values():
            mean, error = mean_and_error(values)
            half = error * tables.t_95(len(values) - 1) if error else 0
            points.append((cells.get(across), factor * mean, factor * half))
    return points


def measured_on(lines: list[Line], metric: str) -> str:
    """A panel's title: which classifier the metric is of."""
    rows = select((row for _, rows in lines for row in rows), metric=metric)
    share, *others = tables.distinct(rows, "labels")
    if metric == "linear_accuracy":
        return "frozen, with a linear probe"
    how = "probed" if metric == "probe_accuracy" else "fine-tuned"
    return f"{how} on {tables.share_of(share, rows)} of the labels" if share and not others else ""


def style_of(cells: dict[str, Any], lines: list[Line], number: int | None) -> dict[str, Any]:
    """An ensemble is dashed, in its method's colour. With a `number`, each curve has its own."""
    is_ensemble = cells["method"] != figures.family(cells)
    colour = figures.colour(cells, [other for other, _ in lines])
    return {"color": colour if number is None else f"C{number}", "ls": "--" if is_ensemble else "-"}


def plot(figure: Figure, lines: list[Line], across: str, names: list[str], columns: list) -> None:
    """A panel for each metric. What has only one value along the axis is a horizontal line."""
    apart: list[str] = []  # what the legend needs, to tell the curves apart
    for name in ("method", *names):
        apart += [name] * (name != across and differs(lines, name, apart))
    curves: dict[str, list[Line]] = {joined(cells, apart): [] for cells, _ in lines}
    for line in (ordered := sorted(lines, key=lambda line: in_order(line[0], [across]))):
        curves[joined(line[0], apart)].append(line)
    values = [*dict.fromkeys(c[across] for c, _ in ordered if c.get(across) is not None)]
    is_number = all(type(value) in (int, float) for value in values)
    place = {value: value if is_number else i for i, value in enumerate(values)}
    axes = figures.panels(figure, len(columns), across=2)
    figure.set_size_inches(9, 0.8 + 2.8 * math.ceil(len(columns) / 2))
    shown: Payload = {}
    for ax, (metric, ood) in zip(axes, columns, strict=True):
        if is_number and 0 < 10 * values[0] <= values[-1]:
            ax.set_xscale("log")
        for number, (name, curve) in enumerate(curves.items()):
            style = style_of(curve[0][0], lines, None if apart == ["method"] else number)
            points = points_of(curve, across, metric, ood)
            aside = ScaledTranslation((number - len(curves) / 2) / 25, 0, figure.dpi_scale_trans)
            is_level = len(curve) == 1 and across != "method" and len(curves) < len(lines)
            for _, y, half in (p for p in points if is_level or p[0] is None):
                shown[name] = ax.axhline(y, lw=1, **style)
                at = ax.get_yaxis_transform() + aside  # its interval stands at the left edge
                ax.vlines(0.06, y - half, y + half, style["color"], lw=1, transform=at)
                ax.update_datalim([(1, y - half), (1, y + half)], updatex=False)
            if points := [(place[p[0]], *p[1:]) for p in points if not is_level and p[0] in place]:
                xs, means, halves = zip(*points, strict=True)
                style |= {"marker": "o", "ms": 4} | ({} if is_number else {"ls": ""})
                shown[name] = bars = ax.errorbar(xs, means, halves, elinewidth=1, **style)
                for part in bars.get_children():  # side by side, so that none is hidden
                    part.set_transform(ax.transData + aside)
        ticks = [one_line(text(value))[-30:] for value in values]
        ax.set_xticks([*place.values()], ticks, rotation=30 * (sum(map(len, ticks)) > 40))
        ax.set_xticks([], minor=True)
        ax.set(xlabel=across.removeprefix("--"), xmargin=0.2, ymargin=0.05)
        ax.set_title(measured_on(lines, metric))
        ax.set_ylabel(one_line(tables.heading(metric, ood, columns)))
    if apart:
        figure.legend(shown.values(), [f" {name}" for name in shown], loc="outside right center")


def title_of(lines: list[Line], across: str) -> str:
    where = ", ".join(
        dict.fromkeys(f"{cells['experiment']} on {cells['data']}" for cells, _ in lines)
    )
    counts = sorted({len(by_seed(rows)) for _, rows in lines})
    seeds = f"means of {' or '.join(map(str, counts))} seeds, with 95% intervals"
    return f"By {across.removeprefix('--')}: {where} ({seeds if counts != [1] else 'one seed'})"


def joined(cells: dict[str, Any], names: Sequence[str]) -> str:
    found = ((name, text(cells.get(name))) for name in names)
    return one_line(", ".join(f"{n[2:]} {v}" if n[:2] == "--" else v for n, v in found if v))


def main(argv: Sequence[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    folders = {folder.resolve(): folder for folder in args.folders}.values()
    versions: list[tuple] = []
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
