"""The batched augmentations, each against torchvision's own at the same parameters."""

import pytest
import torch
import torchvision.transforms.v2.functional as TF
from helpers import CPU

from ssl_harness import two_views
from ssl_harness.augment import MEAN, STD, Augmenter, draw, encode


def in_0_to_1(view):
    return view * torch.tensor(STD)[:, None, None] + torch.tensor(MEAN)[:, None, None]


def both(box=(0, 0, 32, 32), flip=False, jitter=(1, 1, 1, 0), gray=False, low=0, high=256, side=32):
    """Our view of a random image, and that image as torchvision takes it."""
    pixels = torch.randint(low, high, (1, 32, 32, 3), dtype=torch.uint8)
    box, flip, jitter, gray = (torch.tensor([value]) for value in (box, flip, jitter, gray))
    choices = encode(box / 32, flip, jitter.float(), gray)
    (view,) = Augmenter(32, CPU, view_size=side)(pixels, choices[None])
    return in_0_to_1(view[0]), pixels[0].permute(2, 0, 1) / 255


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-4, rtol=0)


@pytest.mark.parametrize("side", [32, 20])
@pytest.mark.parametrize("flip", [False, True])
def test_crop_resize_and_flip(flip, side):
    for _ in range(20):
        height, width = torch.randint(2, 33, (2,)).tolist()
        top, left = (int(torch.randint(33 - side, ())) for side in (height, width))
        view, image = both((top, left, height, width), flip, side=side)
        expected = TF.resized_crop(image, top, left, height, width, [side, side], antialias=False)
        close(view, TF.horizontal_flip(expected) if flip else expected)


@pytest.mark.parametrize("factor", [0.2, 0.9, 1.8])
@pytest.mark.parametrize("i", range(3), ids=["brightness", "contrast", "saturation"])
def test_each_colour_change(i, factor):
    view, image = both(jitter=[factor if j == i else plain for j, plain in enumerate((1, 1, 1, 0))])
    close(view, (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation)[i](image, factor))


def test_colour_changes_compose_where_nothing_clips():
    view, image = both(jitter=(1.2, 0.7, 1.3, 0), gray=True, low=80, high=170)
    image = TF.adjust_saturation(TF.adjust_contrast(TF.adjust_brightness(image, 1.2), 0.7), 1.3)
    close(view, TF.rgb_to_grayscale(image, 3))


@pytest.mark.parametrize("hue", [1 / 3, -1 / 3])
def test_hue_is_exact_at_a_third_of_a_turn(hue):
    view, image = both(jitter=(1, 1, 1, hue))
    close(view, TF.adjust_hue(image, hue))


@pytest.mark.parametrize("hue", [0.05, -0.1, 0.2])
def test_elsewhere_hue_turns_as_far_as_torchvisions_but_keeps_the_mean(hue):
    view, image = both(jitter=(1, 1, 1, hue), low=80, high=170)
    colours = view, TF.adjust_hue(image, hue)
    ours, theirs = (torch.complex(2 * r - g - b, 3**0.5 * (g - b)) for r, g, b in colours)
    assert (ours / theirs).angle()[theirs.abs() > 0.01].rad2deg().abs().max() < 2.3
    close(view.mean(dim=0), image.mean(dim=0))


def test_unaugmented_images_are_normalised_as_torchvision_does():
    pixels = torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8)
    expected = TF.normalize(pixels.permute(0, 3, 1, 2) / 255, MEAN, STD)
    close(Augmenter(8, CPU).plain(pixels), expected)


def test_each_image_gets_its_own_draw():
    pixels = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8).expand(64, -1, -1, -1)
    choices = draw(128, 0.08, 1, torch.Generator()).view(2, 64, -1)
    x1, x2 = Augmenter(32, CPU)(pixels.contiguous(), choices)
    assert len(torch.cat([x1, x2]).flatten(1).unique(dim=0)) == 128


def test_a_cropped_white_image_is_still_white():
    white = torch.full((64, 32, 32, 3), 255, dtype=torch.uint8)
    (view,) = Augmenter(32, CPU)(white, draw(64, 0.08, 0, torch.Generator())[None])
    close(in_0_to_1(view), torch.ones(64, 3, 32, 32))


def test_draws_stay_inside_the_image_and_have_the_stated_odds():
    choices = draw(20_000, 0.3, 1, torch.Generator())
    top, left, height, width, pull = choices[:, :5].T
    edges = torch.stack([top, top + height, left, left + width])
    assert edges.min() >= -1e-6 and edges.max() <= 1 + 1e-6
    assert 0.3 - 1e-6 <= (height * width.abs()).min() < 0.31
    gray = (choices[:, 5:8] - choices[:, 8:11]).abs().amax(dim=1) < 1e-6
    odds = [(happens).float().mean().item() for happens in (width < 0, pull != 0, gray)]
    assert odds == pytest.approx([0.5, 0.8, 0.2], abs=0.015)


def test_small_views_have_their_size_and_their_crops_their_range():
    ramp = (8 * torch.arange(32)).expand(500, 3, 32, 32)  # a view's range shows its crop's width
    views = two_views(ramp, batch_size=500, min_crop=0.2, max_crop=0.3, view_scale=0.5, jitter=0)
    for view in next(iter(views)):
        assert view.shape == (500, 3, 16, 16)
        widths = in_0_to_1(view)[:, 0, 0].diff().abs().median(dim=1).values * 255 / 8 / 2
        assert 0.2 * 3 / 4 < widths.min() ** 2 < 0.17 and 0.37 < widths.max() ** 2 < 0.3 * 4 / 3
    assert next(iter(two_views(ramp, view_scale=0.01)))[0].shape[2:] == (7, 7)
