"""What we measure beyond the papers' own scores, and the data of the figures."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import combinations
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

import crosssiam
import csghmc
import ood

from ..augment import viewable
from ..comparing import cka, weight_cosine
from ..data.images import Images
from ..finetuning import choose_rate, finetune, labelled_subset
from ..health import COLLAPSED, spread
from ..networks import copy_to
from ..prediction import embed, embed_on, predict
from ..probing import probe
from ..randomness import generator_for
from ..views import TwoViews
from .chain import view_settings
from .evidence import of_accuracy, of_auroc, of_nll, to_text
from .jobs import History, Job
from .tags import is_by_released_code

MOST_TESTED, COMPARED = 3000, 500  # images of each set, in the membership test and for CKA
KNOWN = 2000  # training images, at most, stand for what is familiar
BINS = 30  # of the histograms. Two of them span powers of ten:
RANGES = {"information": (-4.0, 0.0), "distance": (-0.3, 0.5)}
# What the noise of one of P1's cycles adds to the variance of a weight: see docs/experiments.md.
AREA = 0.2 / 2 - math.sin(0.8 * math.pi) / (2 * math.pi)  # under the last fifth of the cosine
PAPERS_VARIANCE = 0.1 * 0.2 * (50 / 256) * AREA / (1 - 0.9)  # T lr (K / n) A / (1 − β)


def in_parts(function: Callable, logits: Tensor) -> Tensor:
    """`function(logits)`, some images at a time, since float64 logits of many classes are large."""
    return torch.cat([function(part.double()) for part in logits.split(1024, dim=1)])


def fair_rates(job: Job, encoders: list[nn.Module], options: dict) -> list[float]:
    """Each encoder's rate for `finetune`. Without --finetune-rates, it is that of the `options`.

    With them, it is the one that suits the last sample of the encoder's run.
    """
    if not (rates := [rate for rate in job.settings.finetune_rates if rate]):
        return [options["lr"]] * len(encoders)
    x, y, chosen = job.train.x, job.train.y, []
    trial: dict[str, Any] = options | {"twins": job.train.twins}
    for encoder in encoders if job.method.restarts else encoders[:1]:
        checkpoint = job.next_checkpoint()
        if not checkpoint.state:
            checkpoint.hold({"lr": choose_rate(encoder, x, y, rates, **trial)})
        chosen.append(checkpoint.state["lr"])
    job.report({"finetune_lr": chosen[0]}, labels=options["labels"], members=1)
    return chosen if job.method.restarts else chosen * len(encoders)


def reseed(job: Job, encoder: nn.Module, first: nn.Module, options: dict, score: Callable) -> None:
    """The control for an ensemble: would one sample, fine-tuned as often, gain as much?

    `first` is that sample's first fine-tuning, and `score` is evaluate.py's.
    """
    S, x, y = job.settings.samples, job.train.x, job.train.y
    if job.method.reseeded and job.settings.reseed and S > 1:
        members = [first]
        for number in range(1, S):
            members.append(finetune(encoder, x, y, member=number, **options, **job.checkpoint()))
        name = f"{job.method_name} reseeded"
        score(job, members, [S], "accuracy", labels=options["labels"], method=name)


def known_features(encoder: nn.Module, x: Tensor, device: torch.device) -> Tensor:
    """Those of some training images, which stand for what is familiar."""
    order = torch.randperm(len(x), generator=generator_for("known"))
    features = embed_on(device, encoder, x[order[:KNOWN]])
    return features.cpu().bfloat16().float().to(device)  # the stored results have this rounding


@contextmanager
def noting_distances(job: Job, members: list) -> Iterator[list[Tensor]]:
    """While the members predict, note how far each image lies from the training images.

    Afterwards, the list has [members, N] for the test images, and then for each foreign set.
    """
    by_set: list[Tensor] = []
    noted: list[list[Tensor]] = [[] for _ in members]  # each member's, a batch at a time

    def noter(known: Tensor, batches: list[Tensor]) -> Callable:
        return lambda _, __, z: batches.append(ood.knn_distance(z, known))

    with ExitStack() as hooks:
        for member, batches in zip(members, noted, strict=True) if job.ood else ():
            known = known_features(member[0], job.train.x, job.device)
            hooks.enter_context(member[0].register_forward_hook(noter(known, batches)))
        yield by_set
    if job.ood:
        distances = torch.stack([torch.cat(batches).cpu() for batches in noted])
        by_set += distances.split([len(images) for images in (job.test, *job.ood)], dim=1)


def score(
    job: Job, logits: list, log_probs: list, distances: list, accuracy: str, row: dict
) -> None:
    """More scores of one ensemble, which is filed under `row`.

    The three lists have an entry for the test images, and then for each foreign set.
    """
    S, y, inside = len(logits[0]), job.test.y, log_probs[0]
    calibrated = ood.calibrate(inside, y)
    job.report({"ece": ood.ece(inside, y), "entropy": ood.entropy(inside).mean().item()}, **row)
    job.report({"calibrated_nll": ood.nll(calibrated, y)}, **row)
    if S > 1:  # one member cannot disagree with itself
        job.report({"agreement": ood.agreement(logits[0])}, **row)
    if S > 1 and job.ensemble_sizes[-1] == S and "diversity" in job.measures:
        job.report({"member_accuracy": fmean(ood.accuracy(each, y) for each in logits[0])}, **row)
    job.curve("images", of_accuracy(accuracy, inside, y), **row)
    job.curve("images", of_nll("nll", inside, y), **row)
    job.curve("images", of_nll("calibrated_nll", calibrated, y), **row)
    share, confidence, correct = (part.tolist() for part in ood.reliability(inside, y))
    job.curve("reliability", {"share": share, "x": confidence, "y": correct}, **row)
    _score_foreign_images(job, logits, log_probs, distances, row)


def _score_foreign_images(
    job: Job, logits: list, log_probs: list, distances: list, row: dict
) -> None:
    """Other ways than the entropy to tell them from the test images, and histograms of all."""
    entropy = [ood.entropy(each) for each in log_probs]
    information = [in_parts(ood.mutual_information, each) for each in logits]
    S = len(logits[0])
    distance = [each[:S].mean(dim=0) for each in distances]
    for i, images in enumerate(job.ood, 1):
        scores = {
            "auroc_max_prob": ood.auroc(-log_probs[0].amax(dim=1), -log_probs[i].amax(dim=1)),
            "auroc_distance": ood.auroc(distance[0], distance[i]),
            "ood_entropy": entropy[i].mean().item(),
            "kl_from_uniform": ood.kl_from_uniform(log_probs[i]),
        }
        if S > 1:
            scores["auroc_mutual_information"] = ood.auroc(information[0], information[i])
        job.report(scores, ood=images.name, **row)
        for metric, ranked in ("auroc", entropy), ("auroc_distance", distance):
            job.curve("images", of_auroc(metric, ranked[0], ranked[i]), ood=images.name, **row)

    top = math.log(log_probs[0].shape[1])  # the entropy of a uniform prediction
    job.curve("entropy", {"top": top, "counts": _histograms(job, entropy, 0, top)}, **row)
    if S > 1:
        counts = _histograms(job, [each.log10() for each in information], *RANGES["information"])
        job.curve("information", {"counts": counts}, **row)
    if job.ood:
        relative = [(each / distance[0].median()).nan_to_num(1).log10() for each in distance]
        job.curve("distance", {"counts": _histograms(job, relative, *RANGES["distance"])}, **row)


def _histograms(job: Job, values: list[Tensor], low: float, high: float) -> dict[str, list]:
    names = ["test images", *(f"OOD: {images.name}" for images in job.ood)]
    counts = (each.clamp(low, high).histc(BINS, low, high).tolist() for each in values)
    return dict(zip(names, counts, strict=True))


def study(job: Job, encoders: list[nn.Module]) -> None:
    """What P1's encoders have learned by themselves."""
    _look_back(job, encoders[:1])
    if 1 in job.ensemble_sizes:  # EnsembleBYOL has no single encoder to probe
        _probe_each_share(job, encoders[0], job.train.x, job.train.y, [1.0, *_few_labels(job)])
    _count_labels(job, job.train.y)
    if "diversity" in job.measures and len(encoders) > 1:
        _compare_samples(job, encoders)


def study_folds(job: Job, encoders: list[nn.Module], folds: Tensor) -> None:
    """What each of P2's k encoders has learned, from its training folds and from the other."""
    x, y = job.train.x, job.train.y
    _look_back(job, encoders[: job.folds])
    for i, encoder in enumerate(encoders[: job.folds]):
        _probe_each_share(job, encoder, x[folds != i], y[folds != i], _few_labels(job), fold=i)
        if "membership" in job.measures:
            assess_membership(job, encoder, i, folds == i)
    _count_labels(job, y[folds != 0])


def _look_back(job: Job, encoders: list[nn.Module]) -> None:
    """Keep what the report needs of the pre-training, and see whether it has collapsed."""
    trace(job, job.history)
    if getattr(job.history.views, "transform", None):  # for the picture of pairs
        job.curve("views", example_pairs(job.history.views))
    if job.test.twins is not None:  # for the intervals
        job.curve("twins", {"test": job.test.twins.tolist()})
    features = [embed(encoder, job.train.x[varied(job.train)], job.device) for encoder in encoders]
    if min(map(spread, features)) < COLLAPSED:
        job.warn(f"{job.name} has collapsed: all images get nearly the same embedding.")


def _few_labels(job: Job) -> list[float]:
    return [share for share in job.settings.probe_labels if share < 1 and not job.method.restarts]


def _count_labels(job: Job, y: Tensor) -> None:
    """How many images each share of the labels is, for the figures' axes."""
    shares = [*_few_labels(job), *job.settings.labels, 1.0]
    counts = [[share, len(labelled_subset(y, share, 0, 0)[0])] for share in shares]
    job.curve("labels", {"numbers": counts})


def trace(job: Job, history: History) -> None:
    """Keep a pre-training's losses and step sizes, thinned, and where it had how much noise."""
    run, K, loss, rate = history.run, history.K, history.loss, history.rate
    width = max(1, len(loss) // 150)
    restarts = [k for k in range(1, len(rate)) if rate[k] > rate[k - 1]]
    regular = range(len(loss), 0, -width)
    steps = sorted({*regular, *restarts, *(k + 1 for k in restarts), *history.samples})
    values: dict[str, Any] = {"step": steps, "samples": history.samples}
    values["loss"] = [fmean(loss[max(step - width, 0) : step]) for step in steps]
    values["step_size"] = [job.step * rate[step - 1] for step in steps]

    is_hot = run.is_sampled and run.temperature > 0
    noisy = [k for k in range(K) if is_hot and csghmc.is_noisy(k, K, run.explore)]
    if is_hot and run.explore < 1 and not noisy:
        job.warn(f"{job.name} has no noise: a cycle of {K} steps ends before it begins.")
    if is_by_released_code(run.code):  # the formulas know nothing of an edited sampler
        cycles = range(run.cycles if noisy else 0)
        values["noisy"] = [[c * K + noisy[0], c * K + noisy[-1] + 1] for c in cycles]
        if run.rule == "csghmc":
            ell = sum(csghmc.cyclical_lr(k, K, run.lr) / history.n for k in noisy)
            values["noise"] = run.temperature * ell / (1 - run.momentum) / PAPERS_VARIANCE
    job.curve("training", values, objective=job.method.objective)

    if noisy and history.readings:
        values = {"share": [((step - 1) % K + 1) / K for step, *_ in history.readings]}
        values["readings"] = [temperatures for _, *temperatures in history.readings]
        job.curve("thermometers", values | {"T": run.temperature, "explore": run.explore})


def _probe_each_share(
    job: Job, encoder: nn.Module, x: Tensor, y: Tensor, shares: list[float], **keys: Any
) -> None:
    for share in shares:
        job.check_labels(y, share)
        classifier = probe(encoder, x, y, labels=share, **job.probe_options(), **job.checkpoint())
        logits = predict(classifier, job.test.x)
        metric, row = "linear_accuracy", keys | {"members": 1}
        if share < 1:
            metric, row = "probe_accuracy", row | {"labels": share}
        job.report({metric: ood.accuracy(logits, job.test.y)}, **row)
        job.curve("images", of_accuracy(metric, logits, job.test.y), **row)


def _compare_samples(job: Job, encoders: list[nn.Module]) -> None:
    x = job.test.x[varied(job.test)]
    features = [embed(encoder, x, job.device) for encoder in encoders]
    scores = {
        "weight_cosine": fmean(weight_cosine(a, b) for a, b in combinations(encoders, 2)),
        "cka": fmean(cka(a, b) for a, b in combinations(features, 2)),
    }
    for share in job.settings.labels:
        job.report(scores, labels=share, members=len(encoders))


def example_pairs(views: TwoViews) -> dict:
    """Eight of its images, and two views of each: three strips of [8, S, S, 3], as text."""
    images = views.pixels[torch.randperm(len(views.pixels), generator=generator_for("figure"))[:8]]
    strips = [viewable(x.cpu()) for x in (images, *next(views.pairs(images)))]
    return {"strips": [{"shape": [*x.shape], "text": to_text(x)} for x in strips]}


def varied(images: Images) -> Tensor:
    """A seeded choice of images, in which each class has one before any has two."""
    order = torch.randperm(len(images), generator=generator_for("figure"))[:COMPARED]
    earlier = (images.y[order, None] == images.y[order]).tril().sum(dim=1)  # of its own class
    return order[earlier.argsort(stable=True)]


def assess_membership(job: Job, encoder: nn.Module, i: int, is_held: Tensor) -> None:
    """Can network i tell its training images, or its validation fold, from images that none saw?"""
    sets = {
        "train": _tested(job, job.train, (~is_held).nonzero()[:, 0]),
        "val": _tested(job, job.train, is_held.nonzero()[:, 0]),
        "unseen": _tested(job, job.unseen, torch.arange(len(job.unseen))),
    }
    train, val, unseen = _agreements(job, encoder, [images.x for images in sets.values()], i)
    # How often does an image of the set outscore an unseen one? 0.5 is chance.
    found = {"membership_train": ood.auroc(unseen, train), "membership_val": ood.auroc(unseen, val)}
    job.report(found, members=1, fold=i)

    fold = f"validation fold {i}"
    twins = {"test": sets["unseen"].twins, fold: sets["val"].twins}
    groups = {name: [] if each is None else each.tolist() for name, each in twins.items()}
    parts = of_auroc("membership_val", unseen, val, fold)
    job.curve("images", parts | {"twins": groups}, members=1, fold=i)
    scores = {"train": train.tolist(), "val": val.tolist(), "unseen": unseen.tolist()}
    job.curve("membership", scores | {"n": len(job.train)}, fold=i)


def _tested(job: Job, images: Images, index: Tensor) -> Images:
    if len(index) > MOST_TESTED:
        order = torch.randperm(len(index), generator=generator_for("tested", job.seed))
        index = index[order[:MOST_TESTED]]
    return images.part(index, "tested")


def _agreements(job: Job, encoder: nn.Module, sets: list[Tensor], fold: int) -> list[Tensor]:
    """For each set, how well the views of each image agree."""
    network = copy_to(nn.Sequential(encoder, job.projectors[fold]), job.device)
    views = TwoViews(job.train.x, **view_settings(job.runs[0], job.device, stream=fold, epochs=1))

    def agreement(images: Tensor) -> Tensor:
        parts = images.split(256)  # a batch at a time, to save memory
        return torch.cat([crosssiam.membership_score(network, views.pairs(p)) for p in parts])

    return [agreement(images).cpu() for images in sets]
