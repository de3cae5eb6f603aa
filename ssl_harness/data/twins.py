"""Twins are copies of one picture, or frames of one video. Test images must have none in training.

Images are compared as 8 × 8 thumbnails, by 1 − their correlation, mirrored or not. What counts as
close is relative, since all the images of some sources look alike: see docs/own-images.md.
"""

from collections import defaultdict

import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..randomness import generator_for

NEIGHBOURS, CELL = 30, 500


def first_copy(*sets: Tensor) -> Tensor:
    """For each image of all the sets in turn, the number of the first that is identical to it."""
    first: dict[int, int] = {}
    images = (image for x in sets for image in x.numpy())
    return torch.tensor([first.setdefault(hash(x.tobytes()), i) for i, x in enumerate(images)])


def thumbnails(x: Tensor) -> Tensor:
    z = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2).float(), 8)
    return F.normalize((z - z.mean(dim=(2, 3), keepdim=True)).flatten(1), eps=1e-3).view_as(z)


def distances(a: Tensor, b: Tensor) -> Tensor:
    return 1 - torch.maximum(*(a.flatten(1) @ c.flatten(1).T for c in (b, b.flip(3))))


def near_pairs(z: Tensor, y: Tensor) -> Tensor:
    """[pairs, 2]. So that it stays cheap, only images that lie near one pivot are compared."""
    usual, order = torch.zeros(len(z)), torch.randperm(len(z), generator=generator_for("twins"))
    for label in y.unique():  # how far apart two images of a class usually are
        some = z[order[y[order] == label][:100]]
        usual[y == label] = distances(some, some).quantile(0.75)
    pivots, found = z[order[: 1 + len(z) // CELL]], []
    cells = distances(z, pivots).topk(min(2, len(pivots)), largest=False).indices
    for cell in ((cells == c).any(dim=1).nonzero()[:, 0] for c in cells.unique()):
        for rows in cell.split(1024):
            k = min(NEIGHBOURS + 1, len(cell))  # each finds itself too
            d, index = distances(z[rows], z[cell]).topk(k, largest=False)
            crowd = d[:, -1].minimum(usual[rows])  # how near the others come
            found.append((rows, cell[index], d, crowd))
    # Where many images have a neighbour that stands out this much, the source is made of videos.
    stand_out = torch.cat([d[:, :2].amax(dim=1) < 0.17 * crowd for _, _, d, crowd in found])
    share, pairs = 0.25 if stand_out.float().mean() > 0.25 else 0.03, []
    for rows, index, d, crowd in found:
        is_twin = d < (share * crowd).maximum(0.007 * usual[rows])[:, None]
        pairs.append(torch.stack([rows[:, None].expand_as(index), index], dim=2)[is_twin])
    return torch.cat(pairs)


def keep_together(train: Tensor, test: Tensor, y: Tensor) -> Tensor:
    """Which of the training and then the test images should test, so that no twins are parted.

    Only a group that lies on both sides moves, to the side on which its class has room.
    """
    n, z = len(y), torch.cat([thumbnails(part) for x in (train, test) for part in x.split(256)])
    copies = torch.stack([torch.arange(n), first_copy(train, test)], dim=1)
    a, b = torch.cat([near_pairs(z, y), copies]).T.numpy()
    _, group_of = connected_components(coo_array((a >= 0, (a, b)), (n, n)), directed=False)
    members, is_test = defaultdict(list), torch.arange(n) >= len(train)
    for i in torch.randperm(n, generator=generator_for("twins")).tolist():
        members[group_of[i]].append(i)
    parted = [group for group in members.values() if min(group) < len(train) <= max(group)]
    room = torch.zeros(int(y.max()) + 1)
    for group in parted:
        room.index_add_(0, y[group], is_test[group].float())
    for group in parted:
        is_test[group] = bool(room[y[group[0]]] > len(group) / 2)
        room.index_add_(0, y[group], -is_test[group].float())
    return is_test
