"""The map of where each sampled encoder puts a few images."""

import base64
import math
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from torch import Tensor

from ..comparing import turned
from ..work._findings import Row
from .figures import family, most_labels, panels
from .tables import select

MAPPED_METHODS = ("BYOL", "Step-matched SGD", "BBYOL T=0", "BBYOL")  # the last three that have run


def posterior(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    """The first seed of BBYOL, and of the methods that tell most beside it."""
    first = {family(c): c for c in reversed(most_labels(select(curves, kind="posterior")))}
    names = [name for name in MAPPED_METHODS if name in first][-3:] or [*first][-3:]
    axes = panels(figure, len(names))
    figure.set_size_inches(max(4 * len(names), 9), 4.9)
    maps = [torch.tensor(first[name]["points"]) for name in names]  # [samples, images, 2]
    frame = maps[-1].mean(dim=0)
    widest = max(points.var(dim=0).sum().item() for points in maps) + 1e-12
    zoom = min(max(round(0.25 * (frame.square().sum().item() / widest) ** 0.5), 1), 10)
    maps = [points.mean(dim=0).lerp(points, zoom) for points in maps]
    reach = max(points.norm(dim=2).max().item() for points in maps)
    spots = around(frame) * 1.2 * reach
    if zoom > 1:
        figure.supxlabel(f"Every cloud is drawn {zoom} times as large as it is.", fontsize=9)
    for ax, name, points in zip(axes, names, maps, strict=True):
        curve = first[name]
        facing = turned(points.flatten(0, 1), frame.repeat(len(points), 1))  # as the last panel
        pixels = np.frombuffer(base64.b64decode(curve["pixels"]), np.uint8)
        pictures = pixels.reshape(-1, curve["side"], curve["side"], 3)
        for i, cloud in enumerate(facing.view_as(points).unbind(dim=1)):
            draw_cloud(ax, cloud, pictures[i], spots[i], f"C{i}")
        limits = -1.42 * reach - 1e-6, 1.42 * reach + 1e-6
        ax.set(xticks=[], yticks=[], aspect="equal", xlim=limits, ylim=limits)
        ax.spines[:].set(visible=True, color="0.8")
        measured = (f"{part} {curve[part]:.2f}" for part in ("radius", "drift") if part in curve)
        ax.set_title(f"{name}: {len(points)} samples\n{', '.join(measured)}")


def around(points: Tensor) -> Tensor:
    """Evenly spaced spots on the unit circle, each on about the side of its point: [N, 2]."""
    angles = torch.atan2(points[:, 1], points[:, 0])
    even = 2 * math.pi * angles.argsort().argsort() / len(angles)
    even += (angles - even).mean()
    return torch.stack([even.cos(), even.sin()], dim=1)


def draw_cloud(ax: Axes, cloud: Tensor, picture: Any, spot: Tensor, paint: str) -> None:
    """An image's points, the latest first, as a numbered path; and the image at `spot`."""
    centre = cloud.mean(dim=0)
    ax.plot(*cloud.T.tolist(), "o-", markersize=9, color=paint, mec="white", mew=0.4)
    for number, (x, y) in enumerate(cloud.flip(0).tolist(), 1):
        ax.text(x, y, str(number), color="white", size=6.5, ha="center", va="center_baseline")
    ax.plot(*torch.stack([centre, spot]).T.tolist(), color=paint, linewidth=0.5, alpha=0.5)
    image, frame = OffsetImage(picture, zoom=28 / len(picture)), {"ec": paint, "lw": 2}
    ax.add_artist(AnnotationBbox(image, (*spot.tolist(),), pad=0.05, bboxprops=frame))
