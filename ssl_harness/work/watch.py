"""A look at the encoder after each cycle, printed and appended to watch.csv as training goes."""

import csv
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from csghmc import is_noisy

from ..comparing import knn_accuracy
from ..files import as_csv, as_text, locked, write_atomically
from ..health import COLLAPSED, spread
from ..networks import each_encoder, evaluating
from ..prediction import apply
from ..progress import say
from ..randomness import generator_for, seeded
from ..views import TwoViews
from .jobs import Job
from .specs import Pretraining, key

FORMAT = 2  # 1 had no temperatures
NAMES = ["format", "run", "data", "method", "folds", "seed", "step"]  # these tell the lines apart
COLUMNS = [*NAMES, "cycle", "loss", "knn_accuracy", "spread", "projection_spread"]
COLUMNS += ["kinetic_temperature", "configurational_temperature"]
SHARE_OF_TRAINING = 0.025  # of its arithmetic, which decides how many images a look may use
FEWEST_IMAGES, MOST_IMAGES = 30, 6000
COLLAPSED_PROJECTIONS = 0.1  # BatchNorm can keep the features apart while these fall together


class Watch:
    """With folds it follows the first network, and asks about images of its validation fold."""

    def __init__(self, job: Job, run: Pretraining, views: TwoViews, K: int) -> None:
        self.job, self.run, self.K, train = job, run, K, job.train
        self.latest = ""  # for the progress bar
        self.interval = K if run.cycles > 1 else math.ceil(K / 4)  # one cycle gets four looks
        # In a step, two views of each image go forward, and backward at twice that cost.
        images_a_step = views.share * views.n_folds * max(views.n_folds - 1, 1)
        pixels = self.interval * images_a_step * 2 * 3 * views.augment.view_size**2
        count = int(SHARE_OF_TRAINING * pixels) // train.x.shape[1] ** 2
        chosen = torch.randperm(len(train), generator=generator_for("watch"))
        chosen = chosen[: min(max(count, FEWEST_IMAGES), MOST_IMAGES)]
        self.x, self.y = train.x[chosen], train.y[chosen]
        self.held = torch.arange(len(chosen)) % 3 == 0
        if views.folds is not None and len(views.folds) == len(train):
            self.held = views.folds[chosen] == 0

    def is_due(self, step: int) -> bool:
        return step % self.interval == 0 or step % self.K == 0

    def look(self, model: Any, step: int, losses: Tensor, readings: dict[int, Tensor]) -> None:
        job, held, network = self.job, self.held, getattr(model, "networks", [model])[0]
        projector = getattr(network, "projector", nn.Identity())
        # It is seeded, so that not even a random layer moves the run's numbers.
        with seeded(job.device, "watch"), evaluating(projector), torch.no_grad():
            z = apply(each_encoder(network.encoder)[0], self.x, job.device)
            projections = projector(z.to(job.device)).cpu()
        if not z.isfinite().all() or len(held.unique()) < 2:  # the health check names a divergence
            return
        cycle, loss = math.ceil(step / self.K), losses.mean().item()
        knn = knn_accuracy(z[held], self.y[held], z[~held], self.y[~held])
        spreads = spread(z), spread(projections)
        self.latest = f", kNN {knn:.0%}, spread {spreads[0]:.2f}"
        if spreads[0] < COLLAPSED or spreads[1] < COLLAPSED_PROJECTIONS:
            found = "spread {:.2f}, of the projections {:.2f}".format(*spreads)
            say(f"  {job.name}, step {step}: {found} (collapsed)")
        names = key(self.run), as_text(job.train.name), as_text(job.method.name)
        numbers = (round(value, 5) for value in (loss, knn, *spreads))
        late = [r.cpu() for k, r in readings.items() if is_noisy(k - 1, self.K, self.run.explore)]
        heat = [f"{t:.4g}" for t in torch.stack(late).median(dim=0).values] if late else ["", ""]
        cells = FORMAT, *names, job.folds, job.seed, step, cycle, *numbers, *heat
        append(job.store.root / "watch.csv", [*map(str, cells)])


def append(path: Path, cells: list[str]) -> None:
    """Add a line, unless a run that was stopped and has gone on wrote it before."""
    try:
        with locked(path):
            text = path.read_text("utf-8-sig") if path.exists() else ""
            lines = [*csv.reader(text.splitlines(keepends=True))]
            if lines[:1] == [COLUMNS[:-2]]:  # format 1
                text, lines = "", [COLUMNS, *([*line, "", ""] for line in lines[1:])]
                write_atomically(path, as_csv(lines))
            if lines and lines[0] != COLUMNS:
                say(f"warning: {path} has other columns than ours, and is left as it is.")
            elif not any(other[1 : len(NAMES)] == cells[1 : len(NAMES)] for other in lines):
                with path.open("a", encoding="utf-8-sig", newline="") as file:
                    file.write("\r\n" if text and not text.endswith("\n") else "")
                    csv.writer(file).writerows([cells] if lines else [COLUMNS, cells])
    except (PermissionError, UnicodeError) as error:  # a spreadsheet has it open, or has saved it
        say(f"warning: this line is missing from {path}: {error}")
