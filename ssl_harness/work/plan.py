"""From a request to jobs. Every input is loaded and checked here, before anything trains."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torchvision.models import ResNet18_Weights

from ..data.downloads import Download, Unreachable, fetch
from ..data.images import Images, fingerprint, require_memory
from ..data.sources import Sources, is_local, resolve
from ..data.weights import weights_for
from ..errors import UserError
from ..files import digest_of
from ..networks import build_encoder
from ..options.cli import Request
from ..options.experiments import EXPERIMENTS, Experiment
from ..options.settings import Settings
from ..randomness import generator_for
from .edits import Code
from .jobs import Job, pretrainings
from .specs import Pretraining, key
from .store import Store

T = TypeVar("T")
RESNET = Download(ResNet18_Weights.IMAGENET1K_V1.url, None, 45)
FEWEST_LABELS, UNSEEN = 200, 500
SHAPES_LABELS = 100  # with many more, even an untrained encoder learns the built-in shapes


class Plan:
    """`jobs` are the command's. Commands with the same settings and images share a `group`."""

    def __init__(self, request: Request) -> None:
        self.request, self.preset = request, request.row
        self.sources = Sources(
            request.data_dir, request.imagenet, request.dry_run, request.as_found
        )
        self.data = request.data and resolve(request.data)
        self.pretrain_data = request.pretrain_data and resolve(request.pretrain_data)
        self.ood = [*dict.fromkeys(map(resolve, request.ood))]
        self.unreachable: set[str] = set()
        self.store, self.keys_of = Store(request.out, adopt=request.adopt), cache(self._keys_of)
        self.has_our_loader = not Code(Sources, few_images).yours
        settings = {name: request.settings(name)[0] for name in request.experiments}
        self.jobs = [job for name, s in settings.items() for job in self.jobs_of(name, s)]

        overrides = {name: value for name, value in request.overrides.items() if name != "seeds"}
        base = replace(request.settings()[0], seeds=(0,))
        self.given = [*self.named_sources(base)]
        contents = iter(source["contents"] for source in self.given)
        named = [source and next(contents) for source in (self.data, self.pretrain_data, *self.ood)]
        is_offline = "cifar10" in self.unreachable
        self.group = key([request.preset, key(base), overrides, [*named, *contents], is_offline])
        self.store.group = self.group

    def jobs_of(self, name: str, s: Settings, only: Sequence[str] = ()) -> Iterator[Job]:
        request, experiment, note = self.request, EXPERIMENTS[name], self.sources.note
        if not (methods := request.wiring.chosen(experiment.methods, only or request.methods)):
            return
        p2, is_tested = request.wiring.has_folds(methods[0]), "membership" in experiment.measures
        weights, state = ("", None) if p2 else self.start(experiment, s)
        for source, train, test in self.data_sets(experiment, s):
            if p2 and len(train) < 2 * max(s.folds):
                raise UserError(f"{len(train)} train images are too few for {max(s.folds)} folds.")
            if p2 and request.weights:
                note(f"{name}: --weights is for P1, so its networks start untrained")
            if p2 and self.pretrain_data:
                note(f"{name}: its folds need labels, so it pre-trains on {train.name}")
            unlabelled = train if p2 else self.unlabelled(experiment, s, source, train)
            if len(unlabelled) < 2:
                raise UserError(f"{unlabelled.name} has one image, and pre-training needs more.")
            if unlabelled is not train and self.pretrain_data and is_local(self.pretrain_data):
                unlabelled = self.sources.without(unlabelled, test, "test images")
            if p2:  # the folds' probes and distances hold copies of them
                what = f"{name} needs the images of {train.name} four times over, which"
                require_memory(4 * train.x.nbytes, what, "Lower --image-size or --train-limit.")
            ood, settings = self.ood_sets(experiment, source, test), s
            if len(s.labels) == 1 and "labels" not in request.overrides:
                is_easy = source == "shapes" and self.preset.few_shapes_labels
                share, fewest = (0, SHAPES_LABELS) if is_easy else (s.labels[0], FEWEST_LABELS)
                share = max(share, min(1.0, math.ceil(100 * fewest / len(train)) / 100))
                settings = replace(s, labels=(share,))  # so that a small data set has enough
            about: dict[str, Any] = {"inputs": key([train.key, test.key, unlabelled.key])}
            if test.labels is not None:
                about["commonest"] = test.y.bincount().max().item() / len(test)
            about |= {"settings": asdict(settings), "origins": request.settings(name)[1]}

            for seed, k in ((seed, k) for seed in s.seeds for k in (s.folds if p2 else (1,))):
                is_halved = is_tested and "full-size" not in experiment.measures
                limit = min(s.pretrain_limit or 10**9, len(unlabelled) // (1 + is_halved))
                few, unseen = few_images(unlabelled, max(limit, 2 * k), seed) or (unlabelled, test)
                sets: Any = {"unlabelled": few, "train": few if p2 else train, "test": test}
                known = reversed([*sets.values(), *ood])
                keys = {found: key for each in known for found, key in self.keys_of(each).items()}
                start = Pretraining(seed=seed, encoder="", weights=weights, images=few.key, folds=k)
                for method in methods:
                    rule = request.wiring.rules.get(method.rule)  # Random has none
                    yield Job(
                        **{"experiment": name, "method": method, **sets},
                        runs=pretrainings(method, settings, request.wiring, start, is_tested),
                        settings=settings,
                        measures=experiment.measures,
                        cyclical=not rule or rule.cyclical,
                        step=rule.step if rule else 1.0,
                        ood=ood,
                        unseen=unseen,
                        keys=keys,
                        weights=state,
                        device=request.device,
                        store=self.store,
                        about=dict(about),
                    )

    def _keys_of(self, images: Images) -> dict[str, str]:
        """A key such as a data set's name holds only for these contents, and for our own loader."""
        if images.x.is_meta:
            return {}
        contents = fingerprint(images.x, images.labels)
        name = images.key if self.has_our_loader else contents
        return {contents: name, fingerprint(images.x, None): name}

    def or_else(self, default: str, instead: str, load: Callable[[str], T]) -> T:
        """A quick run goes on without a default download. A named source never comes here."""
        if default not in self.unreachable:
            try:
                return load(default)
            except Unreachable as error:
                if not self.preset.works_offline:
                    raise
                print(f"note: {error}\nnote: going on with '{instead}' in place of {default}.")
                self.unreachable.add(default)
        return load(instead)

    def data_sets(self, experiment: Experiment, s: Settings) -> Iterator[tuple]:
        """Each source of labelled images, with its training and its test images."""

        def load(source: str) -> tuple:
            return source, *self.sources.labelled(source, s.image_size, s.train_limit)

        if self.data:
            yield load(self.data)
        elif not self.preset.papers_data:
            yield self.or_else("cifar10", "shapes", load)
        else:
            for source in experiment.data:
                if source == "imagenet10" and not self.request.imagenet:
                    self.sources.note("imagenet10: left out; pass --imagenet DIR to include it")
                else:
                    yield load(source)

    def unlabelled(self, experiment: Experiment, s: Settings, source: str, train: Images) -> Images:
        """What P1 pre-trains on. Never the test images of `source`."""

        def load(name: str) -> Images:
            if name == source and not (wanted and name in self.sources.with_unlabelled):
                return train
            return self.sources.unlabelled(name, "pre-training", s.image_size, s.train_limit)

        wanted, special = self.pretrain_data, experiment.pretrain_data == "tiny-imagenet"
        if not (wanted or self.data or self.unreachable) and (special or self.preset.papers_data):
            wanted = experiment.pretrain_data
            return self.or_else(wanted, source, load)
        if special and not wanted:
            self.sources.note(f"tiny-imagenet: no --pretrain-data, so pre-training on {train.name}")
        return load(wanted or source)

    def ood_set(self, name: str, source: str | None, test: Images) -> Images:
        if name == source and name not in self.sources.with_spare_split:
            return replace(test, labels=None)  # its own test set, even where we made the split
        return self.sources.unlabelled(name, "OOD", test.x.shape[1])

    def ood_sets(self, experiment: Experiment, source: str, test: Images) -> tuple[Images, ...]:
        load = partial(self.ood_set, source=source, test=test)
        if "membership" in experiment.measures:  # its networks are too poor to be worth asking
            return ()
        if self.ood or not experiment.ood:
            return tuple(map(load, self.ood))
        if self.data or source == "shapes":
            return (load("unseen-shapes"),)
        defaults = experiment.ood if self.preset.papers_data else self.preset.ood
        return tuple(self.or_else(name, "unseen-shapes", load) for name in defaults)

    def start(self, experiment: Experiment, s: Settings) -> tuple[str, Any]:
        """The fingerprint and the state dict of the weights that P1's encoder starts from."""
        request, name = self.request, "imagenet1k-v1"
        if not request.weights:
            if not experiment.imagenet_weights:
                return "", None
            self.sources.downloads[RESNET] = (request.data_dir / RESNET.filename).exists()
            if request.dry_run:
                return name, None
        path = request.weights or fetch(RESNET, request.data_dir)
        encoder = build_encoder(s.encoder, s.widths, s.image_size or 32)
        state, digest = weights_for(path, encoder, self.sources.note), digest_of(path)
        if not request.weights and f"-{digest[:8]}." not in path.name:  # torchvision's scheme
            raise UserError(f"{path} is damaged. Delete it, and run again.")
        if path.resolve() == (request.out / "encoder.pt").resolve():
            self.sources.note("warning: this run moves its own --weights into reports/")
        return digest[:24] if request.weights else name, state

    def named_sources(self, s: Settings) -> Iterator[dict[str, str]]:
        """Each source that the command names. Its contents count, and not where or when it lies."""
        named = [("--data", self.data), ("--pretrain-data", self.pretrain_data)]
        for flag, source in (*named, *(("--ood", name) for name in self.ood)):
            if source:
                contents = self.contents(flag, source, s) if is_local(source) else source
                yield {"flag": flag, "name": self.sources.name(source), "contents": contents}
        if path := self.request.weights:
            yield {"flag": "--weights", "name": path.name, "contents": digest_of(path)[:24]}

    def contents(self, flag: str, source: str, s: Settings) -> str:
        if not self.data:  # the data sets may then have several sizes
            purpose, limit = ("OOD", 0) if flag == "--ood" else ("pre-training", s.train_limit)
            return self.sources.unlabelled(source, purpose, s.image_size, limit).key
        train, test = self.sources.labelled(self.data, s.image_size, s.train_limit)
        if flag == "--data":
            return key([train.key, test.key])
        if flag == "--ood":
            return self.ood_set(source, self.data, test).key
        return self.unlabelled(EXPERIMENTS["p1"], s, self.data, train).key


def few_images(images: Images, count: int, seed: int) -> tuple[Images, Images] | None:
    """`count` of the images, if that leaves any, and some of the rest with their mix of classes.

    A validation fold has its training folds' mix, and that alone must not give it away.
    """
    if count >= len(images):
        return None
    order = torch.randperm(len(images), generator=generator_for("few", seed))
    few, spare = images.part(order[:count].sort().values, f"{count} at seed {seed}"), order[count:]
    alike = spare[:UNSEEN]
    if images.labels is not None:
        wanted = (few.y.bincount() * UNSEEN / count).round().long().tolist()
        alike = torch.cat([spare[images.y[spare] == label][:n] for label, n in enumerate(wanted)])
    return few, images.part(alike if len(alike) else spare, f"not {count} at seed {seed}")
