"""Which classifier a run exports."""

import ood

from . import stored
from .jobs import Job
from .store import mark


def choose(job: Job) -> tuple[str, str]:
    """What is exported, and why. With given weights, their frozen encoder may replace the members.

    It does unless fine-tuning beats it by a standard error, on held-out training images.
    """
    method = job.where(members=len(job.members))["method"]
    if not (job.runs[0].weights and job.members):
        return method, ""
    x, y, share = job.train.x, job.train.y, job.settings.labels[-1]
    last = mark(job.store.load_encoder(job.samples[0], job.untrained), job.samples[0])
    gains = stored.gains_over_start(last, x, y, share)
    gain, error = gains.mean().item(), gains.std().item() / len(gains) ** 0.5
    frozen = stored.probe(job.untrained, x, y, labels=share, **job.probe_options())
    accuracy = ood.accuracy(stored.predict(frozen, job.test.x), job.test.y)
    if gain <= error:
        job.members, method = [frozen], "the given weights, frozen, with a probe"
    return method, (
        f"Exported: {method}. On {len(gains)} held-out training images, {job.method_name}'s "
        f"fine-tuning changes the frozen weights' Brier score by {-gain:+.3f} ± {error:.3f}, where "
        f"lower is better. On the test images, the frozen weights score {accuracy:.1%}."
    )
