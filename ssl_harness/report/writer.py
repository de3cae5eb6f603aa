"""The report: answers on the console, and report.md and report.html beside results.json."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import partial

from ..data.downloads import NAMED
from ..data.listing import figures_in
from ..data.sources import is_local
from ..files import publish
from ..options.experiments import EXPERIMENTS, QUICK
from ..options.settings import flag
from ..work.jobs import Job
from ..work.plan import Plan
from ..work.specs import key
from ..work.store import Payload
from . import figures, galleries, tables
from .answers import HEADING, answers, in_words
from .export import Verdict, exports, judge
from .figures import most_labels
from .page import LOOK_FOR, pages
from .summary import results_file
from .tables import Row, Table, align, distinct, grouped, one_line, select, share_of

NO_REPRODUCTION = "This run is far smaller than the papers', so it is no reproduction."
CHANGED = "These are not the papers' own settings and data, so this is no reproduction."
ONE_SEED = "images, for one seed: try --seeds 0 1 2"
Blocks = Iterator[tuple]  # see page.py


class Report:
    def __init__(self, plan: Plan, pieces: list[Payload]) -> None:
        self.plan, self.pieces, self.sections = plan, pieces, grouped(pieces, "experiment", "data")
        is_paper = plan.request.row.papers_data and set(plan.request.overrides) <= {"seeds"}
        # A user's own file is known by a fingerprint, whatever it is called.
        self.at_paper_settings = is_paper and all(g["contents"] in NAMED for g in plan.given)
        self.figures: dict[str, bytes] = {}
        self.console: list[str] = []
        self.last_screen: list[str] = []
        self.said: set[str] = set()
        self.is_answered = False
        self.remarks: list[str] = []

    def draw(self, name: str, kind: str, plot: Callable, title: str) -> Blocks:
        """A figure and what to look for in it, unless the report has shown it already."""
        if (path := f"figures/{name}.png") not in self.figures:
            self.figures[path] = figures.render(plot, title)
            yield from (("figure", path, title), ("p", "", LOOK_FOR[kind]))

    def shareable(self) -> dict[str, bytes]:
        """The figures that report.html may hold. Your own images stay in their separate files."""
        is_own = any(is_local(g["contents"]) for g in self.plan.given if g["flag"] != "--weights")
        private = [f"figures/{name}.png" for name in ("neighbours", "pairs", "certainty") if is_own]
        return {path: png for path, png in self.figures.items() if path not in private}

    def chart(self, kind: str, pieces: list[Payload]) -> Blocks:
        (rows, curves), name, data = gathered(pieces), pieces[0]["experiment"], pieces[0]["data"]
        if figures.has_data(kind, rows, curves):
            plot, caption = figures.FIGURES[kind]
            suffix = data if re.fullmatch(r"[a-z0-9-]{1,40}", data) else key(data)[:6]
            plot, title = partial(plot, rows=rows, curves=curves), f"{caption}: {title_of(pieces)}"
            yield from self.draw(f"{name}-{kind}-{suffix}", kind, plot, title)

    def table(self, table: Table | None, caveat: str = "") -> Blocks:
        """The console has each sentence of the notes once."""
        if table and len(table.cells) > 1:
            sentences = re.split(r"(?<=\.) ", f"{table.note} {caveat}".strip())
            new = " ".join(text for text in sentences if text not in self.said)
            self.said.update(sentences)
            self.console += [*align(table.cells), f"{textwrap.fill(new, 100)}\n".lstrip()]
            yield from (("table", table.cells), ("p", "", " ".join(sentences)))

    def preamble(self, overs: set[str]) -> str:
        """What a reader must know before the answers."""
        about = [CHANGED if self.plan.request.row.papers_data else NO_REPRODUCTION]
        about *= not self.at_paper_settings
        shares = {p["data"]: p["commonest"] for p in self.pieces if "commonest" in p}
        listed = ", ".join(f"{share:.1%} on {data}" for data, share in shares.items())
        about += [f"Always answering the commonest class scores {listed}."] * bool(shares)
        if overs:
            tuned = [select(gathered(p)[0], metric="accuracy") for p in self.sections.values()]
            most = (most_labels(rows) for rows in tuned if rows)
            labels = " or ".join(dict.fromkeys(share_of(r[0]["labels"], r) for r in most))
            how = f" fine-tuned on {labels} of the labels, or" * bool(labels)
            about += [f"Scores are accuracy %:{how} frozen with all labels."]
            seeds = " or ".join(sorted(over for over in overs if over.endswith("seeds")))
            single = ONE_SEED * any(over.endswith("images") for over in overs)
            about += [
                f"± is a paired 95% interval over {' or '.join(filter(None, [seeds, single]))}."
            ]
        return " ".join(about)

    def answers(self) -> Blocks:
        """For the top of the report, and for the end of the console."""
        found = [*answers([*map(gathered, self.sections.values())])]
        about = self.preamble({over for answer in found for over in answer.overs})
        self.last_screen.append(textwrap.fill(one_line(about), 100))
        yield from [("h", 2, "Answers")] * bool(found) + [("p", "", about)]
        if not found:
            return
        self.is_answered = True
        lines, table = [line for answer in found for line in answer.cells], [HEADING]
        aligned = iter(align([["== Answers ==", *HEADING[1:]], *lines]))
        self.last_screen.append(next(aligned))
        for question, cells, note, _ in found:
            self.last_screen += [one_line(question), *(next(aligned) for _ in cells)]
            self.last_screen += [f"  {line}" for line in textwrap.wrap(one_line(note), 98)]
            table += [[question, "", "", "", ""], *cells]
        yield from (("table", table), ("list", [answer.note for answer in found if answer.note]))

    def opening(self, lead: Job) -> Blocks:
        """The pictures that say most."""
        charts = ([*self.chart("probes", pieces)] for pieces in self.sections.values())
        yield from next(filter(None, charts), ())
        if lead.history.loss:
            plot = partial(galleries.neighbours, job=lead)
            title = f"What was learned: nearest neighbours on {lead.train.name}"
            yield from self.draw("neighbours", "neighbours", plot, title)
        for kind in "diversity", "leakage":  # the tours come first, and show less
            asking = [
                p for (name, _), p in self.sections.items() if kind in EXPERIMENTS[name].figures
            ]
            yield from self.chart(kind, asking[-1]) if asking else ()

    def section(self, pieces: list[Payload]) -> Blocks:
        """One experiment on one data set."""
        first, (rows, curves) = pieces[0], gathered(pieces)
        experiment, seeds = EXPERIMENTS[first["experiment"]], sorted(distinct(rows, "seed"))
        about = f"{experiment.about}. Seeds: {', '.join(map(str, seeds))}"
        about += "; mean ± standard error." if len(seeds) > 1 else "."
        if len(pieces) < len(seeds) * len(grouped(pieces, "method", "folds")):
            about += " Some methods have not yet run on every seed."
        about += on_noise(select(curves, kind="training"))
        start = len(self.console)
        self.console += [f"== {one_line(title_of(pieces))} ==", textwrap.fill(about, 100), ""]
        yield from (("h", 2, title_of(pieces)), ("p", "", about))

        theirs = self.at_paper_settings and first["data"] in experiment.data
        theirs &= first["pretrain_data"] == experiment.pretrain_data or "folds" in first
        theirs &= not first["settings"].get("pretrain_limit")
        caveat = CHANGED if self.at_paper_settings and not theirs else ""  # or the answers say it
        samples, kinds = first["settings"]["samples"], list(experiment.tables)
        if not {"overview", "ood"} & set(kinds) and select(rows, metric="auroc"):
            kinds += ["ood"]
        yield "fold", "Tables"
        for kind in kinds:
            yield from self.table(tables.build_table(kind, rows, samples, theirs), caveat)
        if select(rows, metric="probe_accuracy") and "membership" not in kinds:
            yield from self.table(tables.probe_table(rows))
        yield from self.table(tables.contrast_table(experiment.contrasts, rows, samples))
        yield ("end",)
        if first["experiment"] in QUICK and self.is_answered:  # the answers say enough
            del self.console[start:]
            self.said.clear()
        yield from self.table(tables.own_table(rows, samples))
        for kind in experiment.figures:
            yield from self.chart(kind, pieces)

    def blocks(
        self, results: Payload, lead: Job, verdicts: list[Verdict], method: str, why: str
    ) -> Blocks:
        where, preset = results["environment"], self.plan.request.preset
        yield "h", 1, "Bayesiam report"
        yield "p", "", f"Preset {preset} on {where['device']}, torch {where['torch']}."
        warnings = dict.fromkeys(text for piece in self.pieces for text in piece["warnings"])
        yield from (("p", "Warning:", text) for text in warnings)
        yield from (("p", "Note:", text) for text in self.remarks)
        yield from (*self.answers(), *self.opening(lead), ("h", 2, "The data"))
        notes = {text for piece in self.pieces for text in piece.get("notes", ())}
        yield "list", sorted(notes.union(self.plan.sources.notes))
        for pieces in self.sections.values():
            yield from self.section(pieces)
        self.console += [f"warning: {text}\n" for text in warnings]

        who = f"{method}, seed {lead.seed}, on {lead.train.name}"
        yield "h", 2, "Images"
        yield "p", "", f"predictions.csv and model.pt are those of {who}. {why}".strip()
        title = f"Augmented pairs: {lead.unlabelled.name}"
        yield from self.draw("pairs", "pairs", partial(galleries.pairs, job=lead), title)
        plot = partial(galleries.certainty, job=lead, verdicts=verdicts)
        title = f"The most and least certain images: {who}"
        yield from self.draw("certainty", "certainty", plot, title) if verdicts else ()

        yield from (("fold", "Encoders and settings"), ("h", 2, "Encoders"))
        yield "p", "", "Each method's last encoder. Its other snapshots lie beside it."
        each = (
            (p["rows"][0]["method"], p.get("folds", ""), p["seed"], p["encoder"])
            for p in self.pieces
        )
        lines = [[*map(str, line)] for line in dict.fromkeys(each)]
        yield from (("table", [["method", "k", "seed", "file"], *lines]), ("h", 2, "Settings"))
        settings = results["settings"]
        lines = [[flag(name), str(settings[name]), why] for name, why in results["origins"].items()]
        for experiment, changes in results["experiments"].items():
            lines += [
                [f"{flag(n)} in {experiment}", *map(str, c.values())] for n, c in changes.items()
            ]
        yield from (("table", [["setting", "value", "origin"], *lines]), ("end",))


def on_noise(traces: list[Row]) -> str:
    if not (shares := {curve["method"]: curve["noise"] for curve in traces if "noise" in curve}):
        is_known = all(curve.get("noisy") == [] for curve in traces if curve["loss"])
        return " No method here adds noise." * is_known
    listed = ", ".join(f"{in_words(share)} for {name}" for name, share in shares.items())
    text = f" As a share of the paper's, the variance of a cycle's noise is {listed}."
    more = " That is too little to judge sampling by; the experiment scale-model has more."
    return text + more * (max(shares.values()) < 0.5)


def gathered(pieces: list[Payload]) -> tuple[list[Row], list[Row]]:
    """The rows and the curves of several jobs."""
    rows, curves = ([x for piece in pieces for x in piece[part]] for part in ("rows", "curves"))
    return rows, curves


def title_of(pieces: list[Payload]) -> str:
    name, data, source = (pieces[0][part] for part in ("experiment", "data", "pretrain_data"))
    return f"{name} on {data}" + (f", pre-trained on {source}" if source != data else "")


def write_report(
    plan: Plan, pieces: list[Payload], remarks: list[str], lead: Job, method: str, why: str
) -> None:
    out, results, report = plan.store.root, results_file(plan, pieces), Report(plan, pieces)
    report.remarks = remarks
    verdicts = [judge(lead.members, images.x) for images in (lead.test, *lead.ood) if lead.members]
    files: Payload = pages(
        [*report.blocks(results, lead, verdicts, method, why)], report.shareable()
    )
    files["results.json"] = json.dumps(results, indent=1, allow_nan=False).encode()
    files |= exports(lead, method, verdicts) if verdicts else {}
    before = figures_in(old.read_bytes()) if (old := out / "report.md").is_file() else []
    publish(out, files | report.figures, [*before, "predictions.csv", "encoder.pt", "model.pt"])
    print("", *report.console, *report.last_screen, sep="\n")
    for note in remarks:
        print(f"note: {note}")
    print(textwrap.fill(why, 100), end="\n" * bool(why))
    print(f"Wrote {', '.join(name for name in files if name != 'report.html')} to {out}")
    print(f"For the tables and pictures, open {out / 'report.html'}")
