"""The images and the weights of each experiment. All are loaded and checked before any training."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ..data.downloads import Download, NoDownload, Unreachable, fetch
from ..data.images import Images, require_memory
from ..data.sources import Sources, is_local, resolve
from ..data.weights import weights_for
from ..errors import UserError
from ..files import digest_of
from ..networks import build_encoder
from ..options.cli import Request
from ..options.experiments import EXPERIMENTS, Experiment
from ..options.settings import Settings
from ..randomness import generator_for, keep_together
from .specs import key

T = TypeVar("T")
RESNET = Download("https://download.pytorch.org/models/resnet18-f37072fd.pth", None, 45)
EXPORTS = "encoder.pt", "model.pt"
UNSEEN = 500  # images, for the membership test


class Inputs(NamedTuple):
    """Those of one experiment on one data set."""

    source: str  # of `train` and `test`
    train: Images
    test: Images
    unlabelled: Images
    ood: tuple[Images, ...]
    weights_key: str  # of the weights to start from, if there are any
    weights: Any


class Loader:
    def __init__(self, request: Request) -> None:
        self.request, self.preset = request, request.row
        self.sources = Sources(
            request.data_dir, request.imagenet, request.dry_run, request.as_found
        )
        self.data = request.data and resolve(request.data)
        self.pretrain_data = request.pretrain_data and resolve(request.pretrain_data)
        self.ood = [*dict.fromkeys(map(resolve, request.ood))]
        self.unreachable: set[str] = set()

    def inputs_of(self, name: str) -> list[Inputs]:
        """For each of an experiment's data sets."""
        experiment, (s, _) = EXPERIMENTS[name], self.request.settings(name)
        has_folds = self.request.wiring.has_folds(*experiment.methods)
        weights = ("", None) if has_folds else self.starting_weights(experiment, s)
        found = []
        for source, train, test in self.data_sets(experiment, s):
            if has_folds:
                self.check_folds(name, s, train)
            unlabelled = train if has_folds else self.unlabelled(experiment, s, source, train)
            if len(unlabelled) < 2:
                raise UserError(f"{unlabelled.name} has one image, and pre-training needs more.")
            if unlabelled is not train and self.pretrain_data and is_local(self.pretrain_data):
                unlabelled = self.sources.without_test_images(unlabelled, test)
            ood = self.ood_sets(experiment, source, test)
            found.append(Inputs(source, train, test, unlabelled, ood, *weights))
        return found

    def check_folds(self, name: str, s: Settings, train: Images) -> None:
        if train.different < 2 * max(s.folds):
            raise UserError(
                f"{train.different} different images are too few for {max(s.folds)} folds."
            )
        if self.request.weights:
            self.sources.note(f"{name}: --weights is for P1, so its networks start untrained")
        if self.pretrain_data:
            self.sources.note(f"{name}: its folds need labels, so it pre-trains on {train.name}")
        # The folds' probes and distances hold copies of them.
        what = f"{name} needs the images of {train.name} four times over, which"
        require_memory(4 * train.x.nbytes, what, "Lower --image-size or --train-limit.")

    def or_else(
        self, default: str, instead: str, load: Callable[[str], T], failure: Any = Unreachable
    ) -> T:
        """A quick run goes on without a default download. A named source never comes here."""
        if default not in self.unreachable:
            try:
                return load(default)
            except failure as error:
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
            if name == source and name not in self.sources.with_unlabelled:
                return train
            return self.sources.unlabelled(name, "pre-training", s.image_size, s.train_limit)

        if self.pretrain_data:
            return load(self.pretrain_data)
        is_about_its_data = experiment.pretrain_data == "tiny-imagenet"
        uses_our_data = not (self.data or self.unreachable)
        if uses_our_data and (is_about_its_data or self.preset.papers_data):
            return self.or_else(experiment.pretrain_data, source, load)
        if is_about_its_data:
            self.sources.note(f"tiny-imagenet: no --pretrain-data, so pre-training on {train.name}")
        return train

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
        return tuple(self.or_else(name, "unseen-shapes", load, NoDownload) for name in defaults)

    def starting_weights(self, experiment: Experiment, s: Settings) -> tuple[str, Any]:
        """The key and the state dict of the weights that P1's encoder starts from."""
        request = self.request
        if request.weights:
            path, weights_key = request.weights, digest_of(request.weights)[:24]
            if path.resolve() in [(request.out / name).resolve() for name in EXPORTS]:
                raise UserError(
                    f"this run would replace its own --weights, {path}. Give a new --out."
                )
        elif experiment.imagenet_weights:
            weights_key = "imagenet1k-v1"
            self.sources.downloads[RESNET] = (request.data_dir / RESNET.filename).exists()
            if request.dry_run:
                return weights_key, None
            path = fetch(RESNET, request.data_dir)
            if f"-{digest_of(path)[:8]}." not in path.name:  # torchvision's scheme
                raise UserError(f"{path} is damaged. Delete it, and run again.")
        else:
            return "", None
        encoder = build_encoder(s.encoder, s.widths, s.image_size or 32)
        return weights_key, weights_for(path, encoder, self.sources.note)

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


def few_images(images: Images, count: int, seed: int, whole_groups: bool) -> tuple[Images, Images]:
    """About `count` of the images, and some of the rest that have their mix of classes.

    In the membership test, a validation fold has its training folds' mix, and that alone must not
    give it away. There the few are `whole_groups` of twins, so that the rest are really unseen.
    """
    order = torch.randperm(len(images), generator=generator_for("few", seed))
    is_few = torch.isin(torch.arange(len(images)), order[:count])
    if whole_groups and images.twins is not None:
        is_few = keep_together(is_few, images.y, images.twins, seed)
    few, spare = (
        images.part(is_few.nonzero()[:, 0], f"{count} at seed {seed}"),
        order[~is_few[order]],
    )
    alike = spare[:UNSEEN]
    if images.labels is not None:
        wanted = (few.y.bincount() * UNSEEN / len(few)).round().long().tolist()
        alike = torch.cat([spare[images.y[spare] == label][:n] for label, n in enumerate(wanted)])
    return few, images.part(alike if len(alike) else spare, f"not {count} at seed {seed}")
