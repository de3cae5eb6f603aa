"""How long a command will take: the work that it has left, at the speed that it has shown."""

import time
from collections.abc import Iterable

from ..views import view_size
from .jobs import Job
from .specs import Finetuning, Pretraining
from .store import Store

SAMPLE_SECONDS = 10.0  # of training, before the estimate is given
TRAIN, INFER = 3, 1  # the cost of an image's pass through the encoder, with and without gradients


def costs(job: Job) -> Iterable[tuple[object, float]]:
    """Each unit of a job's work, with the pixels that it passes through an encoder."""
    area = job.inputs.train.x.shape[1] ** 2
    for spec, n in job._units().items():
        if isinstance(spec, Pretraining):
            images = n * max(spec.folds - 1, 1)  # over all its networks
            images = max(images, spec.min_steps * min(spec.batch_size, images) * spec.folds)
            each_view = TRAIN + (INFER if spec.tau else 0)  # the online network, and the target
            side = view_size(job.inputs.unlabelled.x.shape[1], spec.view_scale)
            yield spec, spec.epochs * images * 2 * each_view * side**2
        elif isinstance(spec, Finetuning):
            images = max(round(spec.labels * n), spec.min_steps * min(spec.batch_size, n))
            yield spec, spec.epochs * images * TRAIN * area
        else:
            yield spec, n * INFER * area


class Forecast:
    """Hears of each finished epoch, and says once how long the whole will take."""

    def __init__(self, store: Store, jobs: list[Job], workers: int = 1) -> None:
        self.store, self.start, self.workers = store, time.monotonic(), workers
        self.costs = {spec: cost for job in jobs for spec, cost in costs(job)}
        self.latest: dict[object, tuple[float, float]] = {}  # when, and the share done by then
        self.seconds = self.work = 0.0
        self.said = False

    def hear(self, spec: object, epochs_done: float) -> None:
        """The first epoch that is heard of only starts the clock, since it includes warming up."""
        if self.said or spec not in self.costs:
            return
        assert isinstance(spec, Pretraining | Finetuning)
        now, share = time.monotonic(), epochs_done / spec.epochs
        if spec in self.latest:
            then, before = self.latest[spec]
            self.seconds += now - then
            self.work += (share - before) * self.costs[spec]
        self.latest[spec] = now, share
        if self.seconds >= SAMPLE_SECONDS and self.work:
            left = sum(cost for other, cost in self.costs.items() if not self.store.done(other))
            left -= share * self.costs[spec]
            whole = now - self.start + left * self.seconds / self.work / self.workers
            print(f"  At this speed, the whole command takes about {in_words(whole)}.")
            self.said = True


def in_words(seconds: float) -> str:
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"
