"""A look at the encoder after each cycle, printed and appended to watch.csv as training goes."""

import csv
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from csghmc import is_noisy

from ..comparing import knn_accuracy
from ..files import as_text, locked
from ..health import COLLAPSED, spread
from ..networks import each_encoder, evaluating
from ..prediction import apply
from ..progress import say
from ..randomness import generator_for, keep_together, seeded
from ..views import TwoViews
from .jobs import Job
from .migration import upgrade_watch
from .specs import Pretraining, key

FORMAT = 2
NAMES = ["format", "run", "data", "method", "folds", "seed", "step"]  # these tell the lines apart
COLUMNS = [*NAMES, "cycle", "loss", "knn_accuracy", "spread", "projection_spread"]
COLUMNS += ["kinetic_temperature", "configurational_temperature"]
SHARE_OF_TRAINING = 0.025  # of its arithmetic, which decides how many images a look may use
FEWEST_IMAGES, MOST_IMAGES = 30, 6000
COLLAPSED_PROJECTIONS = 0.1  # BatchNorm can keep the features apart while these fall together


class Watch:
    """With folds it follows the first network, and asks about images of its validation fold."""

    def __init__(self, job: Job, run: Pretraining, views: TwoViews, K: int) -> None:
        self.job, self.run, self.K = job, run, K
        self.latest = ""  # for the progress bar
        self.interval = K if run.cycles > 1 else math.ceil(K / 4)  # one cycle gets four looks
        # In a step, two views of each image go forward, and backward at twice that cost.
        images_a_step = views.share * views.n_folds * max(views.n_folds - 1, 1)
        pixels = self.interval * images_a_step * 2 * 3 * views.augment.view_size**2
        count = int(SHARE_OF_TRAINING * pixels) // job.train.x.shape[1] ** 2
        chosen = torch.randperm(len(job.train), generator=generator_for("watch"))
        chosen = chosen[: min(max(count, FEWEST_IMAGES), MOST_IMAGES)]
        self.x, self.y = job.train.x[chosen], job.train.y[chosen]
        twins = None if job.train.twins is None else job.train.twins[chosen]
        self.held = keep_together(torch.arange(len(chosen)) % 3 == 0, self.y, twins)
        if views.folds is not None and len(views.folds) == len(job.train):
            self.held = views.folds[chosen] == 0

    def is_due(self, step: int) -> bool:
        return step % self.interval == 0 or step % self.K == 0

    def look(self, model: Any, step: int, loss: float, readings: dict[int, Tensor]) -> None:
        job, held = self.job, self.held
        network = getattr(model, "networks", [model])[0]
        projector = getattr(network, "projector", nn.Identity())
        # It is seeded, so that not even a random layer moves the run's numbers.
        with seeded(job.device, "watch"), evaluating(projector), torch.no_grad():
            z = apply(each_encoder(network.encoder)[0], self.x, job.device, job.device)
            projections = projector(z)
        if not z.isfinite().all() or len(held.unique()) < 2:  # the health check names a divergence
            return
        knn = knn_accuracy(z[held], self.y[held], z[~held], self.y[~held])
        z_spread, projection_spread = spread(z), spread(projections)
        self.latest = f", kNN {knn:.0%}, spread {z_spread:.2f}"
        if z_spread < COLLAPSED or projection_spread < COLLAPSED_PROJECTIONS:
            spreads = f"spread {z_spread:.2f}, of the projections {projection_spread:.2f}"
            say(f"  {job.name}, step {step}: {spreads} (collapsed)")

        cells = [FORMAT, key(self.run), as_text(job.train.name), as_text(job.method.name)]
        cells += [job.folds, job.seed, step, math.ceil(step / self.K)]
        cells += [round(value, 5) for value in (loss, knn, z_spread, projection_spread)]
        append(job.store.root / "watch.csv", [*map(str, cells), *self.temperatures(readings)])

    def temperatures(self, readings: dict[int, Tensor]) -> list[str]:
        """Each thermometer's median over the noisy steps."""
        noisy = [readings[k].cpu() for k in readings if is_noisy(k - 1, self.K, self.run.explore)]
        if not noisy or not self.run.is_sampled:
            return ["", ""]
        return [f"{median:.4g}" for median in torch.stack(noisy).median(dim=0).values]


def append(path: Path, cells: list[str]) -> None:
    """Add a line, unless a run that was stopped and has gone on wrote it before."""
    try:
        with locked(path):
            upgrade_watch(path, COLUMNS)
            text = path.read_text("utf-8-sig") if path.exists() else ""
            lines = [*csv.reader(text.splitlines(keepends=True))]
            if lines and lines[0] != COLUMNS:
                say(f"warning: {path} has other columns than ours, and is left as it is.")
            elif not any(line[1 : len(NAMES)] == cells[1 : len(NAMES)] for line in lines):
                with path.open("a", encoding="utf-8-sig", newline="") as file:
                    file.write("\r\n" if text and not text.endswith("\n") else "")
                    csv.writer(file).writerows([cells] if lines else [COLUMNS, cells])
    except (PermissionError, UnicodeError) as error:  # a spreadsheet has it open, or has saved it
        say(f"warning: this line is missing from {path}: {error}")
