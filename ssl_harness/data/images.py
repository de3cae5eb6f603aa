"""Images in memory, images still on disk, and the limit on their size."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from torch import Tensor

import crosssiam

from ..errors import Refused, UserError
from ..randomness import generator_for, keep_together


@dataclass(frozen=True, eq=False)
class Images:
    """Square RGB images, ready to use. `key` is what their work is filed under."""

    name: str
    key: str
    x: Tensor  # uint8 [N, S, S, 3]
    labels: Tensor | None = None  # int64 [N], indices into `classes`
    classes: Sequence[str] = ()
    files: Sequence[str] = ()
    values: Sequence[int | str] = ()  # each class's label as an .npz has it
    twins: Tensor | None = None  # [N], a number that each image shares with its twins, if any has

    def __len__(self) -> int:
        return len(self.x)

    @property
    def y(self) -> Tensor:
        assert self.labels is not None, f"{self.name} has no labels"
        return self.labels

    def part(self, index: Tensor, which: str) -> "Images":
        """Some of the images. `which` joins their key, so it must settle the choice."""
        labels = None if self.labels is None else self.labels[index]
        files = [self.files[i] for i in index.tolist()] if self.files else ()
        twins = None if self.twins is None else if_any(self.twins[index])
        key = f"{self.key}/{which}"
        return replace(self, key=key, x=self.x[index], labels=labels, files=files, twins=twins)

    def folds(self, k: int, seed: int = 0) -> Tensor:
        """Each image's fold, by `crosssiam.stratified_folds`. Twins always share a fold."""
        stratified = crosssiam.stratified_folds(self.y, k, generator_for("folds", seed))
        for classes in self.y, torch.zeros_like(self.y):  # with few groups, the classes give way
            folds = keep_together(stratified, classes, self.twins, seed)
            if folds.bincount(minlength=k).min() >= 2:
                return folds
        raise Refused(
            f"{len(self)} images of {self.name} are too few for {k} folds of at least two. "
            f"Twins share a fold, and only {self.different} of these images are different."
        )

    @property
    def different(self) -> int:
        """The number of images, where twins count as one."""
        return len(self) if self.twins is None else len(self.twins.unique())

    @property
    def twins_key(self) -> str:
        """It joins the key of all work that splits these images. Without twins it is empty."""
        return "" if self.twins is None else fingerprint(self.twins, None)[:8]


def if_any(twins: Tensor) -> Tensor | None:
    """Numbered by their first images, so that the numbers depend on these images alone."""
    first: dict[int, int] = {}
    numbers = [first.setdefault(group, i) for i, group in enumerate(twins.tolist())]
    return torch.tensor(numbers) if len(first) < len(twins) else None


@dataclass(frozen=True, eq=False)
class Split:
    """Images that a reader has found. Only those that are wanted are decoded."""

    files: Sequence[str]
    side: Callable[[], int]  # measures the typical shorter side, in pixels
    read: Callable[[Tensor, int], Tensor]  # (indices, size) -> uint8 [N, size, size, 3]
    labels: Tensor | None = None
    classes: Sequence[str] = ()
    values: Sequence[int | str] = ()


# What a source holds: train, val, test or unlabelled, each opened with True if its labels are
# needed. A source that has no splits has only "train".
Splits = dict[str, Callable[[bool], Split]]
Note = Callable[[str], object]  # tells the user what was assumed or skipped


def fingerprint(pixels: Tensor, labels: Tensor | None) -> str:
    digest = hashlib.sha256(str(tuple(pixels.shape)).encode())
    for part in (pixels, labels):
        if part is not None:
            digest.update(part.contiguous().numpy().data)
    return digest.hexdigest()[:24]


def memory_limit() -> int:
    """Half of the memory of the machine, container or Slurm job, in bytes."""
    names = "MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"
    per_node, per_cpu, cpus = (int(os.environ.get(f"SLURM_{name}") or 0) for name in names)
    limits = [psutil.virtual_memory().total, 2**20 * per_node, 2**20 * per_cpu * cpus]
    if psutil.LINUX:
        limits += [psutil.Process().rlimit(k)[0] for k in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(limit for limit in limits if limit > 0) // 2


def require_memory(size: int, what: str, advice: str) -> None:
    """Refuse before allocating."""
    if size > (limit := memory_limit()):
        raise UserError(
            f"{what} would take {size / 1e9:.1f} GB, and the limit is {limit / 1e9:.1f} GB, half "
            f"of the memory here. {advice}"
        )
