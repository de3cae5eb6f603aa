"""The one kind of training that is kept under --out: a pre-training."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..device import environment
from ..errors import UserError
from ..networks import copy_to, each_encoder
from ..randomness import seed_for
from . import migration
from .chain import Chain
from .jobs import History, Job
from .specs import Pretraining, key
from .store import Checkpoint, Payload


def sample_or_load(
    job: Job, run: Pretraining, model: Any, sampler: Any = None, views: Any = None, K: int = 0
) -> list[nn.Module]:
    """`csghmc.sample`, from its checkpoint. Returns the encoders that `run` keeps, latest first.

    With no sampler, `model` is a ModuleList of encoders, which are kept as they are.
    """
    # Your code may loop over several models with one `run`. They must not get each other's work.
    earlier = [key(replace(history.run, asked_before=0)) for history in job.histories]
    run = replace(run, asked_before=earlier.count(key(run)))
    if job.adopted and not (job.store.is_finished(run) or job.store.checkpoint_path(run).exists()):
        raise UserError(f"{job.name} asks for a pre-training that {job.adopted} lacks: no --adopt.")
    starts = each_encoder(model if views is None else model.to(job.device).encoder)
    untrained = copy_to(starts[0], torch.device("cpu")).eval()

    def train(checkpoint: Checkpoint) -> Payload:
        if views is not None:
            return Chain(job, run, model, sampler, views, K, checkpoint).train()
        for snapshot, encoder in zip(run.snapshots(), starts, strict=True):
            job.store.save_encoder(snapshot, encoder.state_dict())
        return {"loss": [], "rate": [], "samples": []}

    stored = job.store.pretraining(run, train, environment(job.device))
    job.environments.append(migration.environment_of(stored, job.store))
    content = stored["content"]
    for projector, state in zip(job.projectors, content.get("projectors", ()), strict=False):
        projector.load_state_dict(state)
    n = 0 if views is None else views.n
    steps = content["loss"], content["rate"], content["samples"], content.get("readings", [])
    job.histories.append(History(run, untrained, K, n, *steps, views))

    torch.manual_seed(seed_for("later", run.seed))  # your code draws the same, trained or loaded
    kept = [snapshot for snapshot in run.snapshots() if job.method.dense or not snapshot.back]
    job.snapshots += kept
    return [job.store.load_encoder(snapshot, starts[snapshot.fold]) for snapshot in kept]
