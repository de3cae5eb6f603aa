"""The report: tables on the console, and report.md with its figures beside results.json."""

import json
import re
import textwrap
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..options.experiments import EXPERIMENTS
from ..options.settings import flag
from ..work.files import InUse, locked, write_atomically
from ..work.plan import Plan
from ..work.specs import key
from ..work.store import FORMAT, Payload, Store
from . import figures, galleries
from .predictions import predictions_csv
from .results import Findings, results_file, sort_findings
from .tables import Table, build_table, contrast_table, distinct, escape, one_line, select

NO_REPRODUCTION = "This run is far smaller than the papers', so it is no reproduction."
CHANGED = "These are not the papers' own settings and data, so this is no reproduction."


class Report:
    def __init__(self, plan: Plan, pieces: list[Payload], lead: Findings) -> None:
        self.plan, self.pieces, self.lead = plan, pieces, lead
        request = plan.request
        self.at_paper_settings = request.preset == "paper" and set(request.overrides) <= {"seeds"}
        self.files: dict[str, bytes] = {}
        self.console: list[str] = []

    def figure(self, name: str, content: bytes, title: str) -> str:
        self.files[f"figures/{name}.png"] = content
        return f"![{escape(title)}](figures/{name}.png)"

    def table(self, table: Table, caveat: str = "") -> str:
        self.console += [table.text(), textwrap.fill(table.note, 100), caveat and f"{caveat}\n"]
        return f"{table.markdown()}\n\n{table.note} {caveat}".strip()

    def section(self, name: str, data: str, pieces: list[Payload]) -> Iterator[str]:
        """One experiment on one data set."""
        experiment, first = EXPERIMENTS[name], pieces[0]
        rows, curves = ([x for piece in pieces for x in piece[part]] for part in ("rows", "curves"))
        seeds, source = sorted(distinct(rows, "seed")), first["pretrain_data"]
        title = f"{name} on {data}" + (f", pre-trained on {source}" if source != data else "")
        about = f"{experiment.about}. Seeds: {', '.join(map(str, seeds))}"
        about += "; mean ± standard error." if len(seeds) > 1 else "."
        if len(pieces) < len(seeds) * len({(p["method"], p.get("folds")) for p in pieces}):
            about += " Some methods have not yet run on every seed."
        self.console += [f"== {one_line(title)} ==", about, ""]
        yield f"## {escape(title)}\n\n{about}"

        theirs = self.at_paper_settings and (source == experiment.pretrain_data or "folds" in first)
        caveat = (
            "" if theirs else CHANGED if self.plan.request.preset == "paper" else NO_REPRODUCTION
        )
        samples, kinds = first["settings"]["samples"], list(experiment.tables)
        if not {"overview", "ood"} & set(kinds) and select(rows, metric="auroc"):
            kinds += ["ood"]
        for kind in kinds:
            yield self.table(build_table(kind, rows, samples, theirs), caveat)
        if contrasts := contrast_table(experiment.contrasts, rows, samples):
            yield self.table(contrasts)
        for warning in dict.fromkeys(text for piece in pieces for text in piece["warnings"]):
            self.console += [f"warning: {warning}", ""]
            yield f"**Warning:** {warning}"
        suffix = data if re.fullmatch(r"[a-z0-9-]{1,40}", data) else key(data)[:6]
        for kind in experiment.figures:
            plot, caption = figures.FIGURES[kind]
            if kind != "training" or distinct(rows, "method") != ["Random"]:
                png = figures.render(partial(plot, rows=rows, curves=curves), f"{caption}: {title}")
                yield self.figure(f"{name}-{kind}-{suffix}", png, caption)

    def images(self) -> Iterator[str]:
        lead, inputs = self.lead, self.lead.job.inputs
        who = f"{lead.verdicts_of}, seed {lead.job.seed}, on {inputs.train.name}"
        yield f"## Images\n\n`predictions.csv` and `encoder.pt` are those of {escape(who)}."
        for name, plot, title in (
            ("pairs", galleries.pairs, f"Augmented pairs: {inputs.unlabelled.name}"),
            ("certainty", galleries.certainty, f"The most and least certain images: {who}"),
        ):
            yield self.figure(name, figures.render(partial(plot, lead=lead), title), title)

    def appendix(self, results: Payload) -> Iterator[str]:
        yield "## Encoders\n\nEach method's last encoder. Its other snapshots lie beside it."
        encoders = {
            (p["method"], p.get("folds", ""), p["seed"], p["encoder"]): 0 for p in self.pieces
        }
        lines = [[str(cell) for cell in line] for line in encoders]
        yield Table([["method", "k", "seed", "file"], *lines], "").markdown()
        yield "## Settings"
        settings, origins = results["settings"], results["origins"]
        lines = [[flag(name), str(settings[name]), origin] for name, origin in origins.items()]
        for experiment, changes in results["experiments"].items():
            for name, change in changes.items():
                lines.append([f"{flag(name)} in {experiment}", *map(str, change.values())])
        yield Table([["setting", "value", "origin"], *lines], "").markdown()

    def build(self) -> dict[str, bytes]:
        results = results_file(self.plan, self.pieces)
        where = results["environment"]
        blocks = [
            "# Bayesiam report",
            f"Preset `{self.plan.request.preset}` on {where['device']}, torch {where['torch']}.",
            "\n".join(f"- {escape(note)}" for note in self.plan.sources.notes),
        ]
        for name, data in dict.fromkeys((p["experiment"], p["data"]) for p in self.pieces):
            blocks += self.section(name, data, select(self.pieces, experiment=name, data=data))
        blocks += [*self.images(), *self.appendix(results)]
        return self.files | {
            "predictions.csv": predictions_csv(self.lead),
            "report.md": ("\n\n".join(blocks) + "\n").encode(),
            "results.json": json.dumps(
                {"format": FORMAT} | results, indent=1, allow_nan=False
            ).encode(),
        }


def replace_copy(path: Path, content: bytes) -> None:
    """A spreadsheet that has the last predictions open should not cost the rest of the report."""
    try:
        write_atomically(path, content)
    except InUse as error:
        print(f"warning: {path.name} is still the old one: {error}")


def publish(store: Store, files: dict[str, bytes]) -> None:
    """Keep the report in a numbered folder for good, and put a copy at the top of --out."""
    archive = store.root / "reports"
    earlier = sorted(path for path in archive.glob("[0-9]" * 4) if path.is_dir())
    latest = earlier[-1] if earlier else archive / "0000"
    if not all((latest / n).exists() and (latest / n).read_bytes() == files[n] for n in files):
        for name, content in files.items():
            write_atomically(archive / f"{int(latest.name) + 1:04}" / name, content)
    for name, content in files.items():
        replace_copy(store.root / name, content)
    for figure in (figure for folder in earlier for figure in folder.glob("figures/*.png")):
        if f"figures/{figure.name}" not in files:
            (store.root / "figures" / figure.name).unlink(missing_ok=True)


def write_report(store: Store, plan: Plan, lead: Findings) -> None:
    """Report on this command's jobs, and on all others that share its --out and its settings."""
    with locked(store.work / "report"):
        current, others = sort_findings(store, plan)
        if others:
            jobs = dict.fromkeys(f"{piece['method']} at seed {piece['seed']}" for piece in others)
            plan.sources.note(f"left out, because other code computed them: {', '.join(jobs)}")
        report = Report(plan, current, lead)
        publish(store, report.build())
        encoder = store.encoder_path(lead.last_encoder or lead.job.members[0])
        replace_copy(store.root / "encoder.pt", encoder.read_bytes())
    print("", *report.console, sep="\n")
    if others:
        print(f"note: {plan.sources.notes[-1]}")
    print(f"Wrote report.md, results.json, predictions.csv and encoder.pt to {store.root}")
