"""What outlives a run: the lead job's encoder.pt, and its ensemble as model.pt."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ood

from ..data.model import Model, as_content, from_content, read_model
from ..errors import UserError
from ..files import as_bytes
from ..finetuning import labelled_subset
from ..prediction import predict
from ..randomness import generator_for
from ..work._findings import Findings
from ..work.store import Store
from .publishing import replace_copy, set_aside

MARKED = 0.05  # the share of ordinary images that the threshold is set to mark
FEWEST_HELD, MOST_HELD = 100, 2000


def entropy_of(members: Any, x: Tensor, device: torch.device) -> Tensor:
    logits = torch.stack([predict(member, x, device) for member in members])
    return ood.entropy(ood.marginalize(logits.double()))


def threshold(lead: Findings, device: torch.device) -> dict[str, Any]:
    """The entropy above which an image is called unfamiliar, and how many images that marks.

    It is fixed on training images whose labels no member has seen. If those are too few, the test
    images serve: the threshold has no part in any score.
    """
    job, train = lead.job, lead.job.inputs.train
    spare = torch.full((len(train),), not job.method.cross_validated)
    spare[labelled_subset(train.y, job.settings.labels[-1], 0, job.seed)[0]] = False
    order = torch.randperm(len(train), generator=generator_for("threshold"))
    held = order[spare[order]][:MOST_HELD]
    test, *foreign = (verdict.entropy for verdict in lead.verdicts)
    is_enough = len(held) >= FEWEST_HELD
    ordinary = entropy_of(lead.members, train.x[held], device) if is_enough else test

    n = len(ordinary)
    rank = min(math.ceil((1 - MARKED) * (n + 1)), n)  # a new image is as likely to take any rank
    value = ordinary.kthvalue(rank).values.item() + 1e-6  # beyond another device's rounding
    found = {"score": "entropy", "threshold": value, "ordinary": 1 - rank / (n + 1)}
    found |= {"fixed_on": f"{n} held-out {'training' if is_enough else 'test'} images"}
    if is_enough:
        found["test"] = (test > value).double().mean().item()
    if foreign:
        found["ood"] = (torch.cat(foreign) > value).double().mean().item()
    return found


def write_model(path: Path, lead: Findings, device: torch.device) -> bool:
    """Only a model that loads, and then predicts as the run did, is written."""
    if path.exists():
        try:
            read_model(path)
        except UserError:
            set_aside(path)
    inputs, run = lead.job.inputs, lead.job.runs[0]
    x, classes = inputs.test.x[:16], [*map(str, inputs.train.classes)]
    model = Model(lead.members, classes, x.shape[1], threshold(lead, device), lead.verdicts_of)
    content = as_content(model, run.encoder, run.widths)
    try:
        again = entropy_of(from_content(content, device).members, x, device)
        is_same = again.allclose(lead.verdicts[0].entropy[:16], atol=0.01)
    except UserError:
        is_same = False
    if is_same:
        replace_copy(path, as_bytes(content))
    else:
        path.unlink(missing_ok=True)
        cause = f"'{run.encoder}' alone does not give its predictions"
        print(f"warning: there is no model.pt: {cause}.")
    return is_same


def export(store: Store, lead: Findings, device: torch.device) -> list[str]:
    """Returns the names of the files that it wrote."""
    encoder = store.encoder_path(lead.last_encoder or lead.job.members[0])
    replace_copy(store.root / "encoder.pt", encoder.read_bytes())
    has_model = lead.members and write_model(store.root / "model.pt", lead, device)
    return ["encoder.pt", "model.pt"] if has_model else ["encoder.pt"]
