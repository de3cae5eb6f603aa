"""The report: answers on the console, and report.md and report.html beside results.json."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import NamedTuple

from ..data.downloads import NAMED
from ..data.listing import figures_in
from ..data.sources import is_local
from ..files import publish
from ..options.experiments import EXPERIMENTS, QUICK
from ..options.settings import flag
from ..work.plan import Plan
from ..work.results import labelled_rows
from ..work.specs import as_json, key
from ..work.store import FORMAT, Payload, all_of
from . import figures, galleries, tables
from .answers import answers, findings_of, in_words, is_ours
from .differences import contrast_table
from .page import EXPORT_TITLES, LOOK_FOR, Page
from .screen import WIDTH, last_screen, write_top
from .tables import Row, Table, align, distinct, grouped, one_line, select, share_of

NO_REPRODUCTION = "So small a run is no reproduction."
CHANGED = "These are not the papers' own settings and data, so this is no reproduction."


def write_report(plan: Plan, results: list[Payload], remarks: list[str], export: Payload) -> None:
    """`results` are the jobs'. `remarks` say whose they are. export/files.py makes `export`."""
    out, summary = plan.store.root, summary_of(plan, results)
    remarks = [*remarks, *on_the_baseline(plan, distinct(summary["rows"], "method"))]
    report = Report(plan, results)
    report.write(summary, remarks, export)

    files: Payload = report.page.files(report.shareable_figures())
    files["results.json"] = json.dumps(summary, indent=1, allow_nan=False).encode()
    files |= {name: content for name, content in export["files"].items() if "/" not in name}
    outdated = ["predictions.csv", "encoder.pt", "model.pt"]
    if (out / "report.md").is_file():
        outdated += figures_in((out / "report.md").read_bytes())
    publish(out, files | report.figures, outdated)

    screen = last_screen(report.findings, report.answers, report.caveats())
    print("", *report.console, *screen, sep="\n")
    for remark in remarks:
        print(f"note: {remark}")
    print(one_line(export["summary"]))
    print(f"Wrote {', '.join(name for name in files if name != 'report.html')} to {out}")
    print(f"For the tables and pictures, open {out / 'report.html'}")


def summary_of(plan: Plan, results: list[Payload]) -> Payload:
    """results.json. `settings` are the preset's, and `experiments` holds each one's departures."""
    settings, origins = plan.request.settings()
    values = as_json(settings) | {"seeds": sorted(distinct(results, "seed"))}
    departures = {}
    for result in results:
        departures[result["experiment"]] = {
            name: {"value": value, "origin": result["origins"][name]}
            for name, value in result["settings"].items()
            if name != "seeds" and value != values.get(name)
        }
    for file in select(plan.given, flag="--weights"):
        if select(results, folds=None):  # only P1 uses them
            values["weights"] = f"{file['name']} (SHA-256 {file['contents']}...)"
            origins["weights"] = "the command line"
    return {
        "format": FORMAT,
        "environment": all_of(result["environment"] for result in results),
        "settings": {"preset": plan.request.preset, **values},
        "origins": origins,
        "sources": plan.given,
        "experiments": departures,
        "code": [
            dict(zip(("experiment", "method", "version"), names, strict=True))
            for names in grouped(results, "experiment", "method", "label")
        ],
        "rows": [row for result in results for row in result["rows"]],
    }


class Section(NamedTuple):
    """One experiment on one data set."""

    experiment: str
    data: str
    results: list[Payload]
    rows: list[Row]
    curves: list[Row]

    @property
    def title(self) -> str:
        source = self.results[0]["pretrain_data"]
        pretrained = f", pre-trained on {source}" if source != self.data else ""
        return f"{self.experiment} on {self.data}{pretrained}"


class Report:
    """Fills the `page`, its `figures`, and the lines for the `console`."""

    def __init__(self, plan: Plan, results: list[Payload]) -> None:
        self.plan, self.results, self.sections = plan, results, list[Section]()
        all_rows = [row for result in results for row in result["rows"]]
        for (experiment, data), own in grouped(results, "experiment", "data").items():
            rows = [row for result in own for row in labelled_rows(result)]
            curves = [curve for result in own for curve in result["curves"]]
            rows, curves = (figures.with_colours(each, all_rows) for each in (rows, curves))
            self.sections.append(Section(experiment, data, own, rows, curves))
        found = [(section.rows, section.curves) for section in self.sections]
        self.findings = findings_of(found, plan.request.baseline)
        self.answers = [*answers(self.findings)]
        is_paper = plan.request.row.papers_data and set(plan.request.overrides) <= {"seeds"}
        # A user's own file is known by a fingerprint, whatever it is called.
        self.at_paper_settings = is_paper and all(g["contents"] in NAMED for g in plan.given)

        self.page, self.figures = Page(), dict[str, bytes]()
        self.console: list[str] = []
        self.printed_sentences: set[str] = set()

    def write(self, summary: Payload, remarks: list[str], export: Payload) -> None:
        page, where, preset = self.page, summary["environment"], self.plan.request.preset
        page.heading("Bayesiam report", level=1)
        page.paragraph(f"Preset {preset} on {where['device']}, torch {where['torch']}.")
        page.paragraph("The folder figures/ has each figure as PNG and as PDF.")
        warnings = dict.fromkeys(text for result in self.results for text in result["warnings"])
        for text in warnings:
            page.paragraph(text, "Warning:")
        for text in remarks:
            page.paragraph(text, "Note:")
        write_top(page, self.findings, self.answers, self.caveats())
        self.write_main_figures(export)
        page.heading("The data")
        notes = {text for result in self.results for text in result.get("notes", ())}
        page.bullets(sorted(notes.union(self.plan.sources.notes)))
        for section in self.sections:
            self.write_section(section)
        self.console += [f"warning: {text}\n" for text in warnings]
        self.write_images(export)
        with page.folded("Encoders and settings"):
            self.write_appendix(summary)

    def caveats(self) -> list[str]:
        """What a reader must know beside the scores."""
        shares = {each["data"]: each["commonest"] for each in self.results if "commonest" in each}
        listed = ", ".join(f"{share:.1%} of {data}" for data, share in shares.items())
        sentences = [f"The commonest class is {listed}."] if shares else []
        if not self.at_paper_settings:
            sentences.append(CHANGED if self.plan.request.row.papers_data else NO_REPRODUCTION)
        return sentences

    def write_main_figures(self, export: Payload) -> None:
        """The pictures that say most."""
        for section in self.sections:
            if figures.has_data("probes", section.rows, section.curves):
                self.draw_chart("probes", section)
                self.page.bullets([*poor_finetunings(section.rows)])
                break
        self.show_exported("neighbours", export)
        for kind in "diversity", "leakage":
            sections = [s for s in self.sections if kind in EXPERIMENTS[s.experiment].figures]
            if sections:  # the tours come first, and show less
                self.draw_chart(kind, sections[-1])

    def write_section(self, section: Section) -> None:
        experiment, seeds = EXPERIMENTS[section.experiment], sorted(distinct(section.rows, "seed"))
        about = f"{experiment.about}. Seeds: {', '.join(map(str, seeds))}"
        about += ". Scores are means, with 95% intervals." if len(seeds) > 1 else "."
        if len(section.results) < len(seeds) * len(grouped(section.results, "method", "folds")):
            about += " Some methods have not yet run on every seed."
        about += on_noise(select(section.curves, kind="training"))
        self.page.heading(section.title)
        self.page.paragraph(about)

        is_printed = section.experiment not in QUICK  # there, the last screen says enough
        if is_printed:
            self.console += [f"== {one_line(section.title)} ==", textwrap.fill(about, WIDTH), ""]
        with self.page.folded("Tables"):
            for table in self.tables_of(section):
                self.write_table(table, is_printed)
        self.write_table(tables.own_table(section.rows, samples_of(section)), is_printed=True)
        for kind in experiment.figures:
            self.draw_chart(kind, section)

    def tables_of(self, section: Section) -> list[Table]:
        experiment, first, rows = EXPERIMENTS[section.experiment], section.results[0], section.rows
        has_their_images = (
            section.data in experiment.data
            and (first["pretrain_data"] == experiment.pretrain_data or "folds" in first)
            and not first["settings"].get("pretrain_limit")
        )
        kinds, found = list(experiment.tables), []
        if select(rows, metric="auroc") and not {"overview", "ood"} & set(kinds):
            kinds.append("ood")
        for kind in kinds:
            is_theirs = self.at_paper_settings and has_their_images
            table = tables.build_table(kind, rows, samples_of(section), is_theirs)
            if self.at_paper_settings and not has_their_images:  # or a caveat has said so
                table = Table(table.cells, f"{table.note} {CHANGED}")
            found.append(table)
        if "membership" not in kinds:
            found.append(tables.probe_table(rows))
        return [
            *found,
            contrast_table(experiment.contrasts, rows, section.curves, samples_of(section)),
        ]

    def write_table(self, table: Table, is_printed: bool) -> None:
        """Unless it is empty. The console has each sentence of the notes once."""
        if len(table.cells) < 2:
            return
        self.page.table(table.cells)
        self.page.paragraph(table.note)
        if is_printed:
            sentences = re.split(r"(?<=\.) ", table.note)
            new = " ".join(text for text in sentences if text not in self.printed_sentences)
            self.printed_sentences.update(sentences)
            self.console += [*align(table.cells), f"{textwrap.fill(new, WIDTH)}\n".lstrip()]

    def write_images(self, export: Payload) -> None:
        result = export["result"]
        who = f"{export['name']}, seed {result['seed']}, on {result['data']}"
        about = f"predictions.csv and model.pt are those of {who}. {export['summary']}"
        self.page.heading("Images")
        self.page.paragraph(f"{about} {export['reason']}".strip())
        curves = [curve for section in self.sections for curve in section.curves]
        if views := export["views"] + select(curves, kind="views"):
            self.draw("pairs", partial(galleries.pairs, curves=views), title_of("pairs", export))
        self.show_exported("pairs", export)
        self.show_exported("certainty", export)

    def write_appendix(self, summary: Payload) -> None:
        encoders = [["method", "k", "seed", "file"]]
        for result in self.results:
            method, folds = result["rows"][0]["method"], result.get("folds", "")
            line = [method, str(folds), str(result["seed"]), result["encoder"]]
            if line not in encoders:
                encoders.append(line)
        self.page.heading("Encoders")
        self.page.paragraph("Each method's last encoder. Its other snapshots lie beside it.")
        self.page.table(encoders)

        settings = [["setting", "value", "origin"]]
        for name, origin in summary["origins"].items():
            settings.append([flag(name), str(summary["settings"][name]), origin])
        for experiment, changes in summary["experiments"].items():
            for name, new in changes.items():
                settings.append([f"{flag(name)} in {experiment}", str(new["value"]), new["origin"]])
        self.page.heading("Settings")
        self.page.table(settings)

    def draw_chart(self, kind: str, section: Section) -> None:
        experiment, data, _, rows, curves = section
        if figures.has_data(kind, rows, curves):
            plot, caption = figures.FIGURES[kind]
            suffix = data if re.fullmatch(r"[a-z0-9-]{1,40}", data) else key(data)[:6]
            title, name = f"{caption}: {section.title}", f"{experiment}-{kind}-{suffix}"
            self.draw(kind, partial(plot, rows=rows, curves=curves), title, name)

    def draw(self, kind: str, plot: Callable, title: str, name: str = "") -> None:
        if f"figures/{name or kind}.png" not in self.figures:
            self.show(kind, figures.render(plot, title), title, name)

    def show_exported(self, kind: str, export: Payload) -> None:
        names = (name for name in export["files"] if name.startswith(f"figures/{kind}."))
        drawn = {name.rpartition(".")[2]: export["files"][name] for name in names}
        if drawn and f"figures/{kind}.png" not in self.figures:
            self.show(kind, drawn, title_of(kind, export))

    def show(self, kind: str, drawn: dict[str, bytes], title: str, name: str = "") -> None:
        """A figure, and what to look for in it."""
        stem = f"figures/{name or kind}"
        self.figures |= {f"{stem}.{suffix}": content for suffix, content in drawn.items()}
        self.page.figure(f"{stem}.png", title)
        self.page.paragraph(LOOK_FOR[kind])

    def shareable_figures(self) -> dict[str, bytes]:
        """Those that report.html may hold. Your own images stay in their separate files."""
        sources = [source for source in self.plan.given if source["flag"] != "--weights"]
        shared = {path: png for path, png in self.figures.items() if path.endswith(".png")}
        if any(is_local(source["contents"]) for source in sources):
            for name in "neighbours", "pairs", "certainty":
                shared.pop(f"figures/{name}.png", None)
        return shared


def title_of(kind: str, export: Payload) -> str:
    return EXPORT_TITLES[kind].format(name=export["name"], **export["result"])


def on_the_baseline(plan: Plan, names: list[str]) -> Iterator[str]:
    """A remark if it is missing. The names of the user's own rows are known only after the run."""
    baseline = plan.request.baseline
    advice = f"If it has run with other settings, use `compare {plan.store.root} --baseline NAME`."
    if baseline and baseline not in names:
        yield f"this report has no baseline '{baseline}', only {', '.join(names)}. {advice}"
    elif not baseline and not any(map(is_ours, names)):
        yield f"this report has no baseline, such as BBYOL, to compare your method with. {advice}"


def poor_finetunings(rows: list[Row]) -> Iterator[str]:
    """A sentence for each method whose fine-tuning ends far below a probe with no more labels."""
    singles = grouped(select(rows, members=1), "method", "metric", "labels").items()
    means = {index: fmean(row["value"] for row in own) for index, own in singles}
    for (method, metric, share), tuned in means.items():
        frozen = means.get((method, "probe_accuracy", share), 0)
        if share == 1:
            frozen = means.get((method, "linear_accuracy", None), 0)
        if metric == "accuracy" and frozen - tuned > 0.03:
            yield (
                f"Fine-tuned on {share_of(share)} of the labels, {method} scores {tuned:.1%}. "
                f"That is below a probe's {frozen:.1%}, so its rate may not suit it."
            )


def samples_of(section: Section) -> int:
    return section.results[0]["settings"]["samples"]


def on_noise(traces: list[Row]) -> str:
    """A sentence on how much noise the samplers had."""
    shares = {trace["method"]: trace["noise"] for trace in traces if "noise" in trace}
    if not shares:
        is_known = all(trace.get("noisy") == [] for trace in traces if trace["loss"])
        return " No method here adds noise." if is_known else ""
    listed = ", ".join(f"{in_words(share)} for {name}" for name, share in shares.items())
    text = f" Compared with the paper's, the noise that a cycle adds is {listed}."
    if max(shares.values()) < 0.5:
        text += " That is too little to judge sampling by. The experiment scale-model has more."
    return text
