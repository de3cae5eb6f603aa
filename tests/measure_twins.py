"""Both errors of the search for twins: python tests/measure_twins.py PHOTOS [SOURCE ...]

PHOTOS is a source of large photos, of which it makes copies and clips, and counts the missed ones.
Each source's images are taken to be all different, so whatever is found among them counts as false.
"""

import io
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ssl_harness.data.sources import Sources, resolve  # noqa: E402
from ssl_harness.data.twins import find_twins  # noqa: E402
from ssl_harness.inputs import as_pixels  # noqa: E402

SCENES, DRAWS, EACH = 200, 10, 20
random = np.random.default_rng(0)


def jpeg(image):
    image.resize((64, 64)).save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file)


def noisy(image, deviation):
    pixels = np.array(image.resize((32, 32))) + random.normal(0, deviation, (32, 32, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def window(image, left, top=0):
    return image.crop((left, top, left + 128, top + 128))


KINDS = {  # from a photo of 192 pixels to its twins
    "noise": lambda p: [p, noisy(p, 8)],
    "JPEG": lambda p: [p, jpeg(p)],
    "brighter": lambda p: [p, ImageEnhance.Brightness(p).enhance(1.25)],
    "flips and quarter turns": lambda p: [p, *map(p.transpose, range(7))],
    "a turn of 5 degrees": lambda p: [window(p.rotate(angle), 32, 32) for angle in (0, 5)],
    "a turn of 10 degrees": lambda p: [window(p.rotate(angle), 32, 32) for angle in (0, 10)],
    "a zoom": lambda p: [p.crop((t, t, 192 - t, 192 - t)) for t in range(0, 30, 3)],
    "a shaking camera": lambda p: [window(p, *random.integers(13, size=2)) for _ in range(10)],
    "a pan of 1/32 a frame": lambda p: [noisy(window(p, 4 * t), 3) for t in range(14)],
    "a pan of 1/16 a frame": lambda p: [window(p, 8 * t) for t in range(8)],
}


def training_images(source, size, limit):
    return Sources(Path("unused"), as_found=True).labelled(resolve(source), size, limit)[0]


def missed(photos):
    for name, twins_of in KINDS.items():
        scenes = [twins_of(Image.fromarray(photo.numpy())) for photo in photos]
        scene = torch.arange(len(scenes)).repeat_interleave(len(scenes[0]))
        groups = find_twins([as_pixels(sum(scenes, []), 32)], scene % 4).view(len(scenes), -1)
        is_whole = (groups == groups[:, :1]).all(dim=1)
        print(f"{name}: {(~is_whole).sum()} of {len(scenes)} scenes are not found whole")


def false(images):
    found = total = 0
    for _ in range(DRAWS):
        order = torch.from_numpy(random.permutation(len(images)))
        some = torch.cat([order[images.y[order] == label][:EACH] for label in images.y.unique()])
        groups = find_twins([images.x[some]], images.y[some])
        found, total = found + (groups.bincount()[groups] > 1).sum(), total + len(some)
    print(f"{images.name}: {found} of {total} images get a twin, with up to {EACH} a class")


if __name__ == "__main__":
    missed(training_images(sys.argv[1], 192, SCENES).x)
    for source in sys.argv[1:]:
        false(training_images(source, 32, 3000))
