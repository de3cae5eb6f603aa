"""What a job found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..finetuning import labelled_subset
from ..health import COLLAPSED
from ..options.methods import RULES
from ._noise import PAPERS_VARIANCE, cycle_variance, noisy_spans
from .jobs import Job
from .specs import Member, Pretraining
from .store import Payload

Row = dict[str, Any]
BINS, FEWEST_HELD = 30, 50
SCORES = "accuracy", "linear_accuracy", "nll", "ece", "entropy", "agreement"
INFORMATION_RANGE = (-4.0, 0.0)  # of its histogram, in powers of ten


class Verdict(NamedTuple):
    """An ensemble's answer for each image of a set."""

    log_probs: Tensor  # [N, C]
    entropy: Tensor  # [N]
    information: Tensor  # [N], the mutual information


@dataclass
class Findings:
    """A job's numbers (`rows`), the data of its figures (`curves`), and its warnings."""

    job: Job
    rows: list[Row] = field(default_factory=list)
    curves: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)  # of its last ensemble: test, then OOD
    verdicts_of: str = ""
    last_encoder: Member | None = None  # if not the job's first member
    before_and_after: list[nn.Module] = field(default_factory=list)  # an encoder, for a figure
    members: list[nn.Sequential] = field(default_factory=list)  # of its last ensemble
    labels_used: dict[float, float] = field(default_factory=dict)  # if not the share asked for

    def where(self, **keys: Any) -> Row:
        job = self.job
        ensemble = keys.get("members", 1) > 1 and not job.method.restarts
        used = self.labels_used.get(keys.get("labels", 0))
        return {
            "experiment": job.experiment,
            "method": job.method_name + (" ENS" if ensemble else ""),
            "data": job.inputs.train.name,
            "seed": job.seed,
            **({"folds": job.folds} if job.folds > 1 else {}),
            **keys,
            **({"labels_used": used} if used else {}),
        }

    def add(self, metrics: dict[str, float], **keys: Any) -> None:
        self.rows += [self.where(**keys) | {"metric": m, "value": v} for m, v in metrics.items()]

    def _place(self, row: Row) -> tuple:
        """The order of results.json: each ensemble's test scores, its OOD scores, and the rest."""
        sets = [None, *(images.name for images in self.job.inputs.ood), row.get("ood")]
        part = sets.index(row.get("ood")) if "ood" in row or row["metric"] in SCORES else len(sets)
        return row.get("labels", 0), row.get("fold", self.job.folds), row.get("members", 1), part

    def curve(self, kind: str, values: Payload, **keys: Any) -> None:
        self.curves.append(self.where(**keys) | {"kind": kind, **values})

    def trace(self, history: Payload) -> None:
        """Keep a pre-training's losses and step sizes, thinned to a few hundred points."""
        loss, rate = torch.tensor(history["loss"]), torch.tensor(history["rate"])
        width, method = max(1, len(loss) // 150), self.job.method
        restarts = (rate.diff() > 0).nonzero()[:, 0].tolist()  # the last step before each
        marked = [*restarts, *(step + 1 for step in restarts), *(k - 1 for k in history["samples"])]
        last = sorted({*range(len(loss) - 1, -1, -width), *marked})
        step_over_rate = RULES[method.rule].step if method.rule in RULES else 1
        values = {
            "step": [step + 1 for step in last],
            "loss": [loss[max(step + 1 - width, 0) : step + 1].mean().item() for step in last],
            "step_size": (step_over_rate * rate[last]).tolist(),
        }
        self.curves = [curve for curve in self.curves if curve["kind"] != "training"]
        self.curve("training", values | {"samples": history["samples"]}, objective=method.objective)

    def note_noise(self, run: Pretraining, n: int, K: int) -> None:
        """Add to the last trace where its noise was on, and how strong it was."""
        spans = noisy_spans(run, K)
        if run.temperature and run.explore < 1 and not spans:
            self.warn(f"{self.job.name} has no noise: a cycle of {K} steps ends before it begins.")
        if self.job.code.pretraining:  # the formulas know nothing of an edited sampler
            return
        for trace in (curve for curve in self.curves if curve["kind"] == "training"):
            trace["noisy"] = spans
            if run.rule == "csghmc":
                trace["noise"] = cycle_variance(run, n, K) / PAPERS_VARIANCE

    def keep(self, verdicts: list[Verdict], reliability: tuple[Tensor, ...], **keys: Any) -> None:
        """Keep what the figures and predictions.csv need of an ensemble's verdicts."""
        self.verdicts, self.verdicts_of = verdicts, self.where(**keys)["method"]
        share, confidence, accuracy = (part.tolist() for part in reliability)
        self.curve("reliability", {"share": share, "x": confidence, "y": accuracy}, **keys)
        top = torch.tensor(verdicts[0].log_probs.shape[1]).log().item()
        names = ["test images", *(f"OOD: {images.name}" for images in self.job.inputs.ood)]
        named = dict(zip(names, verdicts, strict=True))
        counts = {n: v.entropy.clamp(0, top).histc(BINS, 0, top).tolist() for n, v in named.items()}
        self.curve("entropy", {"top": top, "counts": counts}, **keys)
        if keys.get("members", 1) > 1:
            powers = {n: v.information.log10().clamp(*INFORMATION_RANGE) for n, v in named.items()}
            counts = {n: p.histc(BINS, *INFORMATION_RANGE).tolist() for n, p in powers.items()}
            self.curve("information", {"counts": counts}, **keys)

    def check_spread(self, spread: float) -> None:
        if spread < COLLAPSED:
            self.warn(f"{self.job.name} has collapsed: all images get nearly the same embedding.")

    def _count_labels(self, y: Tensor, share: float) -> int:
        """Each class keeps at least one label, so small classes can give more than was asked."""
        count = len(labelled_subset(y, share, 0, self.job.seed)[0])
        if abs(count - share * len(y)) > 0.1 * share * len(y):
            self.labels_used[share] = count / len(y)
        return count

    def check_labels(self, y: Tensor, share: float, holdout: float) -> None:
        _, held = labelled_subset(y, share, holdout, self.job.seed)
        count, name = self._count_labels(y, share), self.job.inputs.train.name
        if share in self.labels_used:
            self.warn(
                f"{name}: --labels {share:g} gives {count} of the {len(y)} labels, which is "
                f"{count / len(y):.0%}, since each class gives whole images, and at least one."
            )
        if 0 < len(held) < FEWEST_HELD:
            self.warn(
                f"{name}: at --labels {share:g}, only {len(held)} held-out images pick the best "
                "epoch, which is too few to do it well. --holdout 0 keeps the last epoch."
            )

    def _check_finetuning(self) -> None:
        """Warn if it lies two standard errors below a probe that had no more labels."""
        scores = [row for row in self.rows if row.get("members") == 1]
        probes = [row for row in scores if row["metric"] in ("probe_accuracy", "linear_accuracy")]
        for row in (row for row in scores if row["metric"] == "accuracy"):
            share, tuned = row.get("labels", 1), row["value"]
            best = max((p["value"] for p in probes if p.get("labels", 1) <= share), default=0)
            variance = (best * (1 - best) + tuned * (1 - tuned)) / len(self.job.inputs.test)
            if best - tuned > 2 * variance**0.5:
                self.warn(
                    f"{self.job.name}: fine-tuned on {100 * share:g}% of the labels it scores "
                    f"{tuned:.1%}, below a probe's {best:.1%}. Try other --finetune-rates."
                )

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            print(f"warning: {text}")
            self.warnings.append(text)
