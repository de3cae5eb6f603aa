"""Twins are copies of one picture, or frames of one video. No split may part them.

Two images of a class are compared as thumbnails, in all eight flips and turns. They are twins if
they are far closer than is usual in their class, or if both are photos, and far closer than their
other neighbours. Pictures on a plain ground must be all but the same, since different digits or
products can look much alike. docs/own-images.md has the errors that we measured.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..prediction import chunks

# Distances are 1 − a correlation. Two different photos lie about 0.7 apart.
SAME, FURTHEST_TWIN = 0.0005, 0.23
NEAR_COPY, NEAR_PHOTO = 1 / 150, 1 / 25  # as shares of the usual distance in a class
NEIGHBOURS = 30
LARGEST_FULL_SEARCH, CELL, SEARCHED_CELLS = 6000, 200, 8  # images, images on average, and cells


def find_twins(sets: Sequence[Tensor], y: Tensor) -> Tensor:
    """A number for each image of the sets in turn, shared with its twins, theirs, and so on.

    It copies no images, which may fill much of the memory.
    """
    from scipy.sparse import coo_array, csgraph  # here, since most commands do without it

    images = [image for x in sets for image in x.numpy()]
    z = torch.cat([_thumbnails(x) for x in sets])
    pairs = [torch.stack([torch.arange(len(y)), _first_copy(images)], dim=1)]
    for label in y.unique():
        own = (y == label).nonzero()[:, 0]
        is_plain = _is_on_a_plain_ground([images[i] for i in own.tolist()])
        pairs.append(own[_pairs_in_a_class(z[own], is_plain)])
    a, b = torch.cat(pairs).T.numpy()
    links = coo_array((a >= 0, (a, b)), (len(y), len(y)))
    _, groups = csgraph.connected_components(links, directed=False)
    return torch.from_numpy(groups).long()


def has_near_copy(x: Tensor, others: Tensor) -> Tensor:
    """For each image of x, is one of the others the same but for noise, a flip or a turn?"""
    known = _thumbnails(others)
    nearest = _nearest(_thumbnails(x), known, 1)[0][:, 0]
    is_exact = _first_copy([*others.numpy(), *x.numpy()])[len(others) :] < len(others)
    share = NEAR_COPY if _is_on_a_plain_ground([*others.numpy()]) else NEAR_PHOTO
    return is_exact | (nearest < share * _usual_distance(known))


def _first_copy(images: list[np.ndarray]) -> Tensor:
    """For each image, the number of the first that is identical to it."""
    first: dict[int, int] = {}
    return torch.tensor([first.setdefault(hash(x.tobytes()), i) for i, x in enumerate(images)])


def _nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each query's k nearest thumbnails of the bank: their distances, rising, and their numbers.

    Comparing all pairs would take four times as long for twice the images. So a large bank is
    divided into cells, each around one of its images, and a query searches only the nearest cells.
    """
    if len(bank) <= LARGEST_FULL_SEARCH:
        parts = [_distances(part, bank).topk(k, largest=False) for part in queries.split(256)]
        return torch.cat([p.values for p in parts]), torch.cat([p.indices for p in parts])
    centres = bank[::CELL][:LARGEST_FULL_SEARCH]
    cell_of = _nearest(bank, centres, 1)[1][:, 0]
    searched = _nearest(queries, centres, SEARCHED_CELLS)[1]
    distance = torch.ones(len(queries), k)  # until something nearer is found
    neighbour = torch.zeros(len(queries), k, dtype=torch.long)
    for cell in cell_of.unique():
        asking = (searched == cell).any(dim=1).nonzero()[:, 0]
        for members in (cell_of == cell).nonzero()[:, 0].split(LARGEST_FULL_SEARCH):
            found, place = _nearest(queries[asking], bank[members], min(k, len(members)))
            best, which = torch.cat([distance[asking], found], dim=1).topk(k, largest=False)
            candidates = torch.cat([neighbour[asking], members[place]], dim=1)
            distance[asking], neighbour[asking] = best, candidates.gather(1, which)
    return distance, neighbour


def _pairs_in_a_class(z: Tensor, is_on_a_plain_ground: bool) -> Tensor:
    """The twins among each thumbnail's nearest neighbours: [pairs, 2]."""
    distance, neighbour = _nearest(z, z, min(NEIGHBOURS + 1, len(z)))  # each finds itself too
    is_twin = distance < SAME
    if is_on_a_plain_ground:
        is_twin |= distance < NEAR_COPY * _usual_distance(z)
    else:
        others = distance[:, min(NEIGHBOURS, len(z) // 4)]  # how near images come by chance
        limit = others.pow(3).clamp(max=FURTHEST_TWIN)
        is_twin |= distance < torch.minimum(limit[:, None], limit[neighbour])
        is_twin |= distance < NEAR_PHOTO * _usual_distance(z)
    image = torch.arange(len(z))[:, None].expand_as(neighbour)
    return torch.stack([image[is_twin], neighbour[is_twin]], dim=1)


def _thumbnails(x: Tensor) -> Tensor:
    """8 × 8 cells, each relative to the brightness and the contrast around it, at unit length."""

    def around(z: Tensor) -> Tensor:
        return F.avg_pool2d(z, 5, stride=1, padding=2, count_include_pad=False)

    z, parts = torch.empty(len(x), 3, 8, 8), chunks(x)  # a list of results would pin freed memory
    for part, thumbnails in zip(parts, z.split([*map(len, parts)]), strict=True):
        images = part.permute(0, 3, 1, 2).float()
        thumbnails.copy_(F.interpolate(images, 8, mode="bilinear", antialias=True))
    z = z - around(z)
    z = z / (around(z.square().mean(dim=1, keepdim=True)).sqrt() + 4)  # or noise would be blown up
    return F.normalize(z.flatten(1), eps=1e-3).view(z.shape)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """1 − their correlation, in the flip and the turn that fit best: [len(a), len(b)]."""
    best = torch.zeros(len(a), len(b))
    for flipped in a, a.flip(3):
        for turns in range(4):
            turned = flipped.rot90(turns, (2, 3))
            torch.maximum(best, turned.flatten(1) @ b.flatten(1).T, out=best)
    return 1 - best


def _usual_distance(z: Tensor) -> Tensor:
    some = z[:: 1 + len(z) // 200]
    return _distances(some, some).quantile(0.75)


def _is_on_a_plain_ground(images: list[np.ndarray]) -> bool:
    """In most of the images, does most of the border have one colour?"""
    some = images[:: 1 + len(images) // 200]
    sides = np.stack([np.concatenate([x[0], x[-1], x[:, 0], x[:, -1]]) for x in some])
    border = torch.from_numpy(sides).float()  # [N, 4 S, 3]
    is_ground = (border - border.median(dim=1, keepdim=True).values).abs().amax(dim=2) < 16
    return bool(is_ground.float().mean(dim=1).median() > 0.5)
