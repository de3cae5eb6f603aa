"""An augmentation of one's own, in `two_views`."""

import itertools

import pytest
import torch
from helpers import pictures
from torchvision.transforms import Normalize

from ssl_harness import two_views
from ssl_harness.augment import MEAN, STD, viewable

X = pictures(16)[0]


def flat(pairs):
    return torch.stack([torch.stack(pair) for pair in pairs])


def test_it_takes_and_gives_pixels_from_0_to_1():
    plain = flat(two_views(X, batch_size=8)).flatten(0, 2)
    inverted = flat(two_views(X, batch_size=8, transform=lambda views: 1 - views)).flatten(0, 2)
    torch.testing.assert_close(viewable(inverted), 1 - viewable(plain))


def test_it_draws_anew_for_each_view_and_step_but_alike_for_one_seed():
    views = two_views(X, 2, batch_size=8, transform=torch.rand_like)
    before, first = torch.get_rng_state(), flat(views)
    assert torch.get_rng_state().equal(before)  # so the sampler's noise is as without it
    assert len(first.flatten(0, 1).unique(dim=0)) == 8
    torch.manual_seed(1)
    assert flat(views.epoch(1)).equal(first[2:])
    assert not flat(two_views(X, 2, batch_size=8, transform=torch.rand_like, seed=1)).equal(first)


def test_the_pairs_have_it_too_and_keep_their_layout():
    views = two_views(X, transform=torch.zeros_like, layout=torch.channels_last)
    for view in next(views.pairs(X)):
        assert viewable(view).max() < 1e-6 and view.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "transform", [lambda v: None, lambda v: v[0], lambda v: v[:, :1], lambda v: (255 * v).byte()]
)
def test_what_is_no_batch_of_views_is_refused(transform):
    with pytest.raises(ValueError, match="an augmentation must return floats"):
        next(iter(two_views(X, transform=transform)))


def test_one_that_mixes_the_images_of_a_batch_mixes_no_folds():
    def first_views(x):
        folds, mixup = torch.arange(16) % 2, lambda views: (views + views.flip(0)) / 2
        layout = torch.channels_last
        return next(iter(two_views(x, folds=folds, transform=mixup, layout=layout)))[0]

    darker = X.copy()
    darker[::2] //= 2
    before, after = first_views(X), first_views(darker)
    assert before.shape == (2, 8, 3, 8, 8)
    assert before[1].equal(after[1]) and not before[0].equal(after[0])
    assert before[1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("brightness", [0, 155])
@pytest.mark.parametrize(
    "transform",
    [
        Normalize(MEAN, STD),
        Normalize(0.5, 0.5),
        lambda v: 255 * v,
        lambda v: v - 0.45,
        lambda v: (v - v.mean()) / v.std(),
    ],
)
def test_one_that_leaves_the_scale_is_refused_before_training(transform, brightness):
    with pytest.raises(ValueError, match="from 0 to 1.*Normalize"):
        two_views(X // 3 + brightness, transform=transform)


@pytest.mark.parametrize(
    "transform", [lambda v: v + 0.3 * torch.randn_like(v), lambda v: 1.2 * v, lambda v: v - 0.1]
)
def test_one_that_strays_a_little_passes(transform):
    assert flat(two_views(X, transform=transform)).isfinite().all()


def test_a_nan_is_blamed_on_the_augmentation_even_if_it_comes_late():
    calls = itertools.count()
    views = two_views(X, 30, transform=lambda v: v * (torch.nan if next(calls) == 50 else 1))
    with pytest.raises(ValueError, match="augmentation has returned NaN"):
        list(views)
