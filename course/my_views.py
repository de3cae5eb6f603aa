"""Week 2: views of your own making. `python course/experiments.py views` checks them first.

SimCLR learns to ignore whatever differs between two views of an image. So these two functions are
all that tells it what matters. Each gets a batch of images, as floats from 0 to 1, and must leave
that batch as it was. Draw all random numbers with torch, and anew for each image.
"""

import torch
from torch import Tensor

SIDE = 20  # of a crop, in pixels


def crop(x: Tensor) -> Tensor:
    """A random square window of each image: [N, 3, 32, 32] -> [N, 3, SIDE, SIDE].

    Each image gets its own window, which may lie anywhere inside it. You may loop over the images.
    """
    corners = torch.randint(x.shape[-1] - SIDE + 1, (len(x), 2)).tolist()
    pairs = zip(x, corners, strict=True)
    return torch.stack([image[:, top:, left:][:, :SIDE, :SIDE] for image, (top, left) in pairs])


def recolour(x: Tensor) -> Tensor:
    """Each image in other colours: [N, 3, S, S] -> [N, 3, S, S].

    Multiply each channel of each image by its own random factor, from 0.5 to 1.5. That changes both
    the brightness and the tint. Then clip the result, so that it still runs from 0 to 1.
    """
    factors = 0.5 + torch.rand(len(x), 3, 1, 1, device=x.device)
    return (factors * x).clamp(0, 1)
