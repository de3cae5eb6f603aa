"""Write the samples that `load_samples` returns: python tests/release/samples.py RUN

RUN is BBYOL's folder under encoders/, after the command that is recorded below.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from ssl_harness.data.weights import SAMPLES, kind_of

ABOUT = {
    "format": 1,
    "command": "python evaluate.py --preset long --data cifar10",
    "data": "CIFAR-10's 50,000 training images (Krizhevsky, 2009), without their labels",
}


def packed(states):
    """A trained filter is rounded to units of 1/64 of its typical weight, which compress well."""
    arrays = {
        "about": json.dumps(ABOUT | {"encoder": "pooled-fast", "widths": kind_of(states[0])[1]})
    }
    for name in states[0]:
        values = torch.stack([state[name] for state in states]).numpy()
        if values.ndim == 5 and name != "conv0.weight":
            unit = values.std(axis=(0, 2, 3, 4))[:, None, None, None] / 64
            units = np.diff(np.round(values / unit), axis=0, prepend=0)
            arrays |= {name: units.astype(np.int16), f"{name}.unit": unit}
        else:
            arrays[name] = values
    return arrays


if __name__ == "__main__":
    paths = (Path(sys.argv[1], f"cycle{cycle}.pt") for cycle in range(5, 9))
    np.savez_compressed(SAMPLES, **packed([torch.load(path) for path in paths]))
    print(f"{SAMPLES.stat().st_size:,} bytes")
