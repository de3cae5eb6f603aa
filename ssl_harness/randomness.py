"""Seeds, and the random choices of batches and of subsets that follow from them."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

GPUS = "cuda", "mps"


def seed_for(*purpose: str | int) -> int:
    """A seed of its own for each purpose, such as ("noise", seed, epoch)."""
    text = json.dumps(purpose, default=int)  # NumPy's and torch's integers count as Python's
    return int(hashlib.sha256(text.encode()).hexdigest()[:16], 16) >> 1


def generator_for(*purpose: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(*purpose))


@contextmanager
def seeded(device: torch.device, *purpose: str | int) -> Iterator[None]:
    """Seed torch's global generators inside the block, and leave the caller's as they were."""
    on_gpu = device.type in GPUS
    kind = device.type if on_gpu else "cuda"
    with torch.random.fork_rng([device] if on_gpu else [], device_type=kind):
        torch.default_generator.manual_seed(seed_for(*purpose))
        if on_gpu:
            state = torch.Generator(device).manual_seed(seed_for(*purpose)).get_state()
            getattr(torch, kind).set_rng_state(state, device)
        yield


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Of torch's global generators: the CPU's, and the device's."""
    state = {"cpu": torch.get_rng_state()}
    if device.type in GPUS:
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def set_random_state(device: torch.device, state: dict[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type in GPUS and device.type in state:  # a run may move to another kind of device
        getattr(torch, device.type).set_rng_state(state[device.type], device)


def epoch_shape(n: int, batch_size: int, min_steps: int) -> tuple[int, int]:
    """Steps in an epoch of n images, and images in a step. Neither is ever 0."""
    batch_size = min(batch_size, n)
    return max(n // batch_size, min_steps), batch_size


def batches(n: int, steps: int, size: int, generator: torch.Generator) -> Tensor:
    """[steps, size] indices: whole batches of a shuffle, and of further ones if they run out.

    The few images left over by one epoch's shuffle have their turn in another's.
    """
    per_pass = n // size
    shuffles = [torch.randperm(n, generator=generator) for _ in range(math.ceil(steps / per_pass))]
    return torch.cat([order[: per_pass * size] for order in shuffles]).view(-1, size)[:steps]


def split_by_class(
    labels: Tensor, share: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The indices of a random `share` of each class, never less than one image, and of the rest.

    With one seed, a smaller share is a subset of a larger one.
    """
    order = torch.randperm(len(labels), generator=generator)
    chosen = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        own = order[labels[order] == label]
        chosen[own[: max(1, round(share * len(own)))]] = True
    return chosen.nonzero()[:, 0], (~chosen).nonzero()[:, 0]


def keep_together(parts: Tensor, labels: Tensor, twins: Tensor | None, seed: int = 0) -> Tensor:
    """Mend a split of any kind, so that it parts no twins. `parts` says where each image lies.

    A class in which some twins are parted is dealt again, a whole group at a time, and each part
    gets about as many of it as before. The other classes stay as they are.
    """
    if twins is None:
        return parts
    part_of, label_of, group_of = parts.tolist(), labels.tolist(), twins.tolist()
    groups = defaultdict(list)
    for i in torch.randperm(len(parts), generator=generator_for("twins", seed)).tolist():
        groups[group_of[i]].append(i)
    by_class = defaultdict(list)
    for group in sorted(groups.values(), key=len, reverse=True):
        by_class[label_of[min(group)]].append(group)

    for own in by_class.values():
        if all(part_of[i] == part_of[group[0]] for group in own for i in group):
            continue
        wanted, dealt = Counter(part_of[i] for group in own for i in group), Counter[int]()
        for number, group in enumerate(own):
            empty = [part for part in wanted if not dealt[part]]
            choices = empty if len(own) - number <= len(empty) else [*wanted]  # each part gets some
            part = min(choices, key=lambda part: (dealt[part] + len(group)) / wanted[part])
            dealt[part] += len(group)
            for i in group:
                part_of[i] = part
    return torch.tensor(part_of, dtype=parts.dtype)
