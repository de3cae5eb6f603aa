"""What outlives a run: one job's predictions.csv, encoder.pt and model.pt, and their pictures."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ood

from ..errors import UserError
from ..files import as_bytes, as_csv, as_text, read_tensors
from ..networks import copy_to
from ..prediction import chunks, predict
from ..report import figures
from ..report.page import EXPORT_TITLES
from ..views import TwoViews
from ..work import migration
from ..work.chain import new_networks, view_settings
from ..work.extras import example_pairs, in_parts
from ..work.jobs import Job
from ..work.plan import Plan
from ..work.results import export_order, is_of
from ..work.store import Payload, checkpoints, read_export, write_export
from . import pictures
from .choice import choose_members
from .familiar import what_is_familiar
from .model import Model, as_content, from_content

Names = Sequence[str]
COLUMNS = ("set", "file", "label", "prediction", "confidence", "entropy", "mutual_information")


class Verdict(NamedTuple):
    """An ensemble's answer for each image of a set."""

    log_probs: Tensor  # [N, C]
    entropy: Tensor  # [N]
    information: Tensor  # [N], the mutual information


def export(plan: Plan, results: list[Payload]) -> Payload:
    """That of the report's first job, in which this code's come before others'.

    It is made once, and kept beside that job's result. So the order of commands does not matter.
    """
    for result in sorted(results, key=lambda r: (r["code"] != plan.code.field, export_order(r))):
        path = result["path"].with_suffix(".export.zip")
        if not path.exists() and (earlier := migration.export_of_2_1(plan.store.root, result)):
            write_export(path, earlier)
        job = next((job for job in plan.jobs if is_of(result, job)), None)
        if not path.exists() and job:
            with checkpoints(path.with_suffix(".{}.checkpoint.pt")) as open_next:
                job.next_checkpoint = open_next
                write_export(path, export_of(job, result))
        if path.exists():
            return read_export(path) | {"result": result}
    raise UserError("another command has replaced this one's results. Give it again.")


def export_of(job: Job, result: Payload) -> Payload:
    """Its files and figures, and the words on them for the report."""
    untrained, views = start_of(job)
    members, name, reason = choose_members(job, untrained)
    known, unfamiliar, logits = what_is_familiar(job, members)
    verdicts, train = [*map(judge, logits)], job.train
    classes, size = [*map(str, train.classes)], train.x.shape[1]
    model = Model(members, classes, size, unfamiliar, name, known, train.values)
    encoder_file = job.store.root / result["encoder"]
    files = {"predictions.csv": predictions(job, verdicts), "encoder.pt": encoder_file.read_bytes()}
    files |= model_file(model, job, verdicts[0])

    plots = {"certainty": partial(pictures.certainty, job=job, verdicts=verdicts)}
    if job.runs[0].epochs:
        trained = copy.deepcopy(untrained)
        trained.load_state_dict(read_tensors(encoder_file))
        plots["neighbours"] = partial(pictures.neighbours, job=job, encoders=[untrained, trained])
    for kind, plot in plots.items():
        drawn = figures.render(plot, EXPORT_TITLES[kind].format(name=name, **result))
        files |= {f"figures/{kind}.{suffix}": content for suffix, content in drawn.items()}

    log_probs, y = verdicts[0].log_probs, job.test.y
    scores = f"Test accuracy {ood.accuracy(log_probs, y):.1%}, NLL {ood.nll(log_probs, y):.2f}"
    return {
        "files": files,
        "name": name,
        "summary": f"Exported: {name}, on all {len(train):,} labels. {scores}.",
        "reason": reason,
        "views": [example_pairs(views) | {"method": job.method_name}],
    }


def start_of(job: Job) -> tuple[nn.Module, TwoViews]:
    """Its untrained encoder and its views. A job that an earlier command ran has them no more."""
    run, x, cpu = job.runs[0], job.unlabelled.x, torch.device("cpu")
    usual_views = TwoViews(x, **view_settings(run, cpu, epochs=1, batch_size=2))
    if job.histories:
        return job.history.untrained, job.history.views or usual_views  # Random has had none
    encoder, _, _ = new_networks(job, run, x, None)[0]
    return copy_to(encoder, cpu).eval(), usual_views


def judge(logits: Tensor) -> Verdict:
    log_probs = in_parts(ood.marginalize, logits)
    return Verdict(log_probs, ood.entropy(log_probs), in_parts(ood.mutual_information, logits))


def lines_of(sets: Names, files: Names, labels: Names, verdict: Any, classes: Names) -> Iterator:
    top, guesses = verdict.log_probs.max(dim=1)
    numbers = torch.stack([top.exp(), verdict.entropy, verdict.information], dim=1).tolist()
    for i, guess in enumerate(guesses.tolist()):
        names = sets[i], files[i], labels[i], classes[guess]
        yield [*map(as_text, names), *(f"{abs(value):.6f}" for value in numbers[i])]


def predictions(job: Job, verdicts: list[Verdict]) -> bytes:
    """`verdicts` are on the test images, and then on each foreign set."""
    lines = [[*COLUMNS]]
    for images, verdict in zip((job.test, *job.ood), verdicts, strict=True):
        sets = ["test" if images is job.test else f"ood: {images.name}"] * len(images)
        labels = pictures.labels_of(images)
        lines += lines_of(sets, images.files, labels, verdict, job.train.classes)
    return as_csv(lines)


def model_file(model: Model, job: Job, on_test: Verdict) -> dict[str, bytes]:
    run = job.runs[0]
    content = as_content(model, run.encoder, run.widths)
    if predicts_as_the_run_did(content, job, on_test):
        return {"model.pt": as_bytes(content)}
    print(f"warning: there is no model.pt: '{run.encoder}' alone does not give its predictions.")
    return {}


def predicts_as_the_run_did(content: dict[str, Any], job: Job, expected: Verdict) -> bool:
    x = chunks(job.test.x)[0]  # as in the run, since a GPU rounds by the batch's size
    try:
        members = from_content(content, job.device).members
        found = judge(torch.stack([predict(member, x) for member in members]))
    except (UserError, RuntimeError, ValueError):
        return False
    return found.entropy[:16].allclose(expected.entropy[: len(x)][:16], atol=0.01)
