"""The scripts that reproduce published figures, at a tiny size. No score is judged here."""

import numpy as np
import published
import pytest
import torch
from helpers import pictures, steps_taken, write_npz

from course import imagenet_start
from ssl_harness import build_encoder


@pytest.mark.parametrize(
    "recipe",
    ["conv4", *(pytest.param(f"resnet-{x}", marks=pytest.mark.slow) for x in ("simclr", "byol"))],
)
def test_a_recipe_goes_on_after_a_stop_and_a_finished_one_starts_afresh(
    recipe, tmp_path, monkeypatch, capsys
):
    data = write_npz(tmp_path / "toy.npz", n=6)
    words = [recipe, "--data", data, "--out", tmp_path, "--epochs", 3, "--seeds", 0]
    words = [*map(str, words), "--device", "cpu"]
    with pytest.MonkeyPatch.context() as patch:
        whole = steps_taken(patch)
        expected = published.main(words)
    assert "untrained" in capsys.readouterr().out and not [*tmp_path.glob("*.pt")]

    steps = steps_taken(monkeypatch, stop_at=len(whole) // 2 + 1)  # in the last epoch
    with pytest.raises(KeyboardInterrupt):
        published.main(words)
    steps.clear()
    monkeypatch.undo()
    steps = steps_taken(monkeypatch)
    assert published.main(words) == expected and "going on after epoch" in capsys.readouterr().out
    assert len(steps) == len(whole) - 2 and steps[-1] == whole[-1]


def test_equal_votes_follow_the_many_and_weighted_ones_the_near():
    features, y = torch.tensor([[1.0, 0], [1, 1], [1, 1.1], [-9, 0]]), torch.tensor([0, 1, 1, 0])
    query = torch.tensor([[5.0, 0]])
    assert published.votes(features, y, query, 3, torch.inf).tolist() == [[1, 2]]
    weights = (torch.tensor([1, 2**-0.5, 2.21**-0.5]) / 0.1).exp()
    expected = torch.tensor([[weights[0], weights[1] + weights[2]]])
    torch.testing.assert_close(published.votes(features, y, query, 3, 0.1), expected)


def test_a_mode_needs_over_100_samples_and_four_chains_pool_theirs():
    visits = [[0] * 101 + [1] * 60, [1] * 60 + [2] * 101, [3] * 161, [3] * 161]
    samples = published.MODES[torch.tensor(visits)] + torch.tensor([0.2, 0])
    alone, in_fours, variances = published.count_modes(samples)
    assert alone.tolist() == [1] * 4 and in_fours.tolist() == [4]
    assert variances.tolist() == pytest.approx([0.02] * 4, abs=1e-4)


def test_without_cycles_a_chain_has_the_true_variance_of_its_mode():
    samples = published.gaussians(cyclical=False, chains=200, steps=1000)[:, 600:]
    assert published.count_modes(samples)[2].mean().item() == pytest.approx(0.03, rel=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_both_libraries_start_alike_and_the_race_draws_its_figure(tmp_path):
    pytest.importorskip("lightly")
    import race

    assert race.seconds_to_reach(45, np.array([[0, 30], [10, 40], [20, 50], [30, 44]])) == 15
    data = write_npz(tmp_path / "toy.npz", n=130)
    words = f"beside-lightly --data {data} --out {tmp_path} --epochs 1 --seeds 0".split()
    for curves in published.main(words).values():
        assert curves["ours"].shape == curves["lightly"].shape == (1, 2, 2)
        assert curves["ours"][0, 0, 1] == curves["lightly"][0, 0, 1]
    assert (tmp_path / "beside-lightly.png").exists()


@pytest.mark.slow
def test_the_study_of_an_imagenet_start_scores_every_rule(tmp_path, monkeypatch, capsys):
    torch.save(build_encoder("small", (4, 512)).state_dict(), tmp_path / "start.pt")
    x, y = pictures(48)
    data = write_npz(tmp_path / "toy.npz", x_train=x, y_train=y)
    for name, value in {"SIZE": 8, "BATCH": 4, "STEPS": 20}.items():
        monkeypatch.setattr(imagenet_start, name, value)
    words = f"{tmp_path}/start.pt --data {data} --pretrain-data {data} --seeds 0".split()
    imagenet_start.main(words)
    scores, leads = capsys.readouterr().out.split("The lead")
    for loss in "BYOL", "SimCLR":
        assert all(f"{loss}, {rule} " in scores for rule in imagenet_start.RULES)
        assert f"{loss}, over the given weights" in leads
