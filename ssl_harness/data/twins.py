"""Twins are copies of one picture, or frames of one video. No split may part them.

Two images of a class are compared as thumbnails, in all eight flips and turns. They are twins if
they are far closer than is usual in their class, or if both are photos, and far closer than their
other neighbours. Pictures on a plain ground must be all but the same, since different digits or
products can look much alike. docs/own-images.md has the errors that we measured.
"""

import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

# Distances are 1 − a correlation. Two different photos lie about 0.7 apart.
SAME, FURTHEST_TWIN = 0.0005, 0.23
NEAR_COPY, NEAR_PHOTO = 1 / 150, 1 / 25  # as shares of the usual distance in a class
NEIGHBOURS = 30


def find_twins(x: Tensor, y: Tensor) -> Tensor:
    """A number for each image, which it shares with its twins, their twins, and so on."""
    pairs = [torch.stack([torch.arange(len(x)), _first_copy(x)], dim=1)]
    for label in y.unique():
        own = (y == label).nonzero()[:, 0]
        pairs.append(own[_pairs_in_a_class(x[own])])
    a, b = torch.cat(pairs).T.numpy()
    _, groups = connected_components(coo_array((a >= 0, (a, b)), (len(x), len(x))), directed=False)
    return torch.from_numpy(groups).long()


def has_near_copy(x: Tensor, others: Tensor) -> Tensor:
    """For each image of x, is one of the others the same but for noise, a flip or a turn?"""
    known = _thumbnails(others)
    nearest = torch.cat([_distances(z, known).amin(dim=1) for z in _thumbnails(x).split(512)])
    is_exact = _first_copy(others, x)[len(others) :] < len(others)
    share = NEAR_COPY if _is_on_a_plain_ground(others) else NEAR_PHOTO
    return is_exact | (nearest < share * _usual_distance(known))


def _first_copy(*sets: Tensor) -> Tensor:
    """For each image of all the sets in turn, the number of the first that is identical to it."""
    first: dict[int, int] = {}
    images = (image for x in sets for image in x.numpy())
    return torch.tensor([first.setdefault(hash(x.tobytes()), i) for i, x in enumerate(images)])


def _pairs_in_a_class(x: Tensor) -> Tensor:
    """The twins among each image's nearest neighbours: [pairs, 2]."""
    z = _thumbnails(x)
    k = min(NEIGHBOURS + 1, len(x))  # each finds itself too
    parts = [_distances(part, z).topk(k, largest=False) for part in z.split(512)]
    distance = torch.cat([part.values for part in parts])  # [N, k], rising
    neighbour = torch.cat([part.indices for part in parts])

    is_twin = distance < SAME
    if _is_on_a_plain_ground(x):
        is_twin |= distance < NEAR_COPY * _usual_distance(z)
    else:
        others = distance[:, min(NEIGHBOURS, len(x) // 4)]  # how near images come by chance
        limit = others.pow(3).clamp(max=FURTHEST_TWIN)
        is_twin |= distance < torch.minimum(limit[:, None], limit[neighbour])
        is_twin |= distance < NEAR_PHOTO * _usual_distance(z)
    image = torch.arange(len(x))[:, None].expand_as(neighbour)
    return torch.stack([image[is_twin], neighbour[is_twin]], dim=1)


def _thumbnails(x: Tensor) -> Tensor:
    """8 × 8 cells, each relative to the brightness and the contrast around it, at unit length."""

    def around(z: Tensor) -> Tensor:
        return F.avg_pool2d(z, 5, stride=1, padding=2, count_include_pad=False)

    images = (part.permute(0, 3, 1, 2).float() for part in x.split(256))
    z = torch.cat([F.interpolate(part, 8, mode="bilinear", antialias=True) for part in images])
    z = z - around(z)
    z = z / (around(z.square().mean(dim=1, keepdim=True)).sqrt() + 4)  # or noise would be blown up
    return F.normalize(z.flatten(1), eps=1e-3).view(z.shape)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """1 − their correlation, in the flip and the turn that fit best: [len(a), len(b)]."""
    best = torch.zeros(len(a), len(b))
    for flipped in a, a.flip(3):
        for turns in range(4):
            best = best.maximum(flipped.rot90(turns, (2, 3)).flatten(1) @ b.flatten(1).T)
    return 1 - best


def _usual_distance(z: Tensor) -> Tensor:
    some = z[:: 1 + len(z) // 200]
    return _distances(some, some).quantile(0.75)


def _is_on_a_plain_ground(x: Tensor) -> bool:
    """In most of the images, does most of the border have one colour?"""
    x = x[:: 1 + len(x) // 200]
    border = torch.cat([x[:, 0], x[:, -1], x[:, :, 0], x[:, :, -1]], dim=1).float()  # [N, 4 S, 3]
    is_ground = (border - border.median(dim=1, keepdim=True).values).abs().amax(dim=2) < 16
    return bool(is_ground.float().mean(dim=1).median() > 0.5)
