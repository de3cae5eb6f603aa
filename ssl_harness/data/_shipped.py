"""The four samples of BBYOL that come with Bayesiam. samples.npz records how they were made."""

import json
from pathlib import Path

import numpy as np
import torch

from ..networks import Encoder, build_encoder
from ..whitening import freeze_if_whitened

PATH, FORMAT = Path(__file__).with_name("samples.npz"), 1


def load_samples() -> list[Encoder]:
    """Encoders of 32-pixel images, pre-trained on CIFAR-10 (Krizhevsky, 2009) without its labels.

    They are the ends of the last four cycles of `--preset long` at seed 0, the earliest first.
    """
    with np.load(PATH) as file, torch.random.fork_rng([]):
        about = json.loads(str(file["about"]))
        encoders = [build_encoder(about["encoder"], tuple(about["widths"])) for _ in range(4)]
        for name in encoders[0].state_dict():
            values = file[name]  # [samples, ...]
            if f"{name}.unit" in file:  # whole units: the first sample, and then each one's change
                values = values.cumsum(axis=0) * file[f"{name}.unit"]
            for encoder, value in zip(encoders, torch.tensor(values), strict=True):
                encoder.state_dict()[name].copy_(value)
    for encoder in encoders:
        freeze_if_whitened(encoder.place(torch.device("cpu")).eval())
    return encoders
