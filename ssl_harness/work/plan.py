"""From a request to its jobs: one for each experiment, data set, seed, k and method."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import product

from ..options.cli import Request
from ..options.experiments import EXPERIMENTS, RANDOM
from ..options.methods import Method
from ..options.settings import Settings
from .edits import Code
from .inputs import Inputs, Loader, few_images
from .jobs import Job, pretrainings
from .specs import Pretraining, key
from .store import Payload, Store

FEWEST_LABELS = 200
SHAPES_LABELS = 100  # with many more, even an untrained encoder learns the built-in shapes


class Plan:
    """`jobs` are the command's.

    Commands with the same flags for settings, and the same images, have the same `group`,
    whatever their seeds, methods and experiments. In one --out, they share one report.
    """

    def __init__(self, request: Request, code: Code) -> None:
        self.request, self.code, self.store = request, code, Store(request.out)
        self.loader = Loader(request)
        self.sources = self.loader.sources
        self.inputs_of = cache(self.loader.inputs_of)
        methods = _methods_of(request)
        for name in methods:  # whether a download fails is part of the group
            self.inputs_of(name)

        settings = replace(request.settings()[0], seeds=(0,))
        self.given = [*self.loader.named_sources(settings)]
        self.group = self._group(settings)
        self.jobs = [job for name in methods for job in self._jobs_of(name, methods[name])]
        self.folder = self.store.work / f"results-{self.group}"
        self.earlier_results: list[Payload] = []  # those in that folder
        self.token, self.is_afresh = "", False  # see tags.py

    def _group(self, settings: Settings) -> str:
        request, loader = self.request, self.loader
        overrides = {name: value for name, value in request.overrides.items() if name != "seeds"}
        contents: list[str | None] = [source["contents"] for source in self.given]
        for place, source in enumerate([loader.data, loader.pretrain_data]):
            if not source:  # it keeps its place, so that --data X is not taken for --ood X
                contents.insert(place, source)
        is_offline = "cifar10" in loader.unreachable
        return key([request.preset, key(settings), overrides, contents, is_offline])

    def _jobs_of(self, name: str, methods: list[Method]) -> Iterator[Job]:
        experiment, wiring = EXPERIMENTS[name], self.request.wiring
        has_folds = wiring.has_folds(*experiment.methods)
        tests_membership = "membership" in experiment.measures
        for inputs in self.inputs_of(name):
            settings = self._with_enough_labels(self.request.settings(name)[0], inputs)
            for seed, k in product(settings.seeds, settings.folds if has_folds else [1]):
                images = self._images_at(seed, k, inputs, settings, experiment.measures)
                start = Pretraining(seed=seed, encoder="", weights=inputs.weights_key, folds=k)
                twins = inputs.train.twins_key if has_folds else ""
                start = replace(start, images=images["unlabelled"].key, twins=twins)
                for method in methods:
                    rule = wiring.rules.get(method.rule)  # Random has none
                    yield Job(
                        experiment=name,
                        method=method,
                        settings=settings,
                        runs=pretrainings(method, settings, wiring, start, tests_membership),
                        device=self.request.device,
                        measures=experiment.measures,
                        cyclical=rule.cyclical if rule else True,
                        step=rule.step if rule else 1.0,
                        **images,
                        weights=inputs.weights,
                        store=self.store,
                        code=self.code,
                        group=self.group,
                        about=self._about(name, inputs, settings),
                    )

    def _with_enough_labels(self, settings: Settings, inputs: Inputs) -> Settings:
        """A preset's share of the labels is raised on a small data set."""
        if len(settings.labels) > 1 or "labels" in self.request.overrides:
            return settings
        share, fewest = settings.labels[0], FEWEST_LABELS
        if inputs.source == "shapes" and self.request.row.few_shapes_labels:
            share, fewest = 0, SHAPES_LABELS
        enough = min(1.0, math.ceil(100 * fewest / len(inputs.train)) / 100)
        return replace(settings, labels=(max(share, enough),))

    def _images_at(
        self, seed: int, k: int, inputs: Inputs, settings: Settings, measures: Sequence[str]
    ) -> Payload:
        """A job's images. If it pre-trains on only some of them, the seed decides on which."""
        unlabelled, unseen = inputs.unlabelled, inputs.test
        is_halved = "membership" in measures and "full-size" not in measures
        count = len(unlabelled) // 2 if is_halved else len(unlabelled)
        count = max(min(count, settings.pretrain_limit or count), 2 * k)
        if count < len(unlabelled):
            unlabelled, unseen = few_images(unlabelled, count, seed, whole_groups=k > 1)
        train = unlabelled if k > 1 else inputs.train
        if k > 1 and train.twins is not None:
            train.folds(k, seed)  # if it must refuse, it does so before any training
        sets = {"unlabelled": unlabelled, "train": train, "test": inputs.test, "ood": inputs.ood}
        return sets | {"unseen": unseen}

    def _about(self, name: str, inputs: Inputs, settings: Settings) -> Payload:
        train_key = inputs.train.key + inputs.train.twins_key
        about: Payload = {"inputs": key([train_key, inputs.test.key, inputs.unlabelled.key])}
        if inputs.test.labels is not None:
            about["commonest"] = inputs.test.y.bincount().max().item() / len(inputs.test)
        about |= {"settings": asdict(settings), "origins": self.request.settings(name)[1]}
        return about | {"given": self.given, "notes": self.sources.notes}


def _methods_of(request: Request) -> dict[str, list[Method]]:
    """The methods of each experiment that has any.

    Both papers have the untrained baseline. `--methods Random BBYOL` asks only for BBYOL's.
    """
    chosen = {name: request.methods_of(name, request.methods) for name in request.experiments}
    has_trained = any(own not in ([], [RANDOM]) for own in chosen.values())
    for name, own in [*chosen.items()]:
        is_p2 = request.wiring.has_folds(*EXPERIMENTS[name].methods)
        if not own or (is_p2 and own == [RANDOM] and has_trained):
            del chosen[name]
    return chosen
