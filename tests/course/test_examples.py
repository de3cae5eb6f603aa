"""Each question's worked example gives the number that the code gives."""

import itertools
import math
import re
import statistics

import pytest
import torch
from helpers import ROOT
from torch import tensor

import byol
import crosssiam
import csghmc
import frechet
import ood
import simclr
from course._puzzles import at_angle


def slope(function, at, entry):
    return torch.func.grad(lambda x: function(x).sum())(tensor(at)).flatten()[entry]


def anchors_loss(cosines, t):
    return -(cosines / t).log_softmax(dim=0)[0]


def shrunk():
    theta = torch.ones(1, requires_grad=True)
    sampler, theta.grad = csghmc.CSGHMC([theta], 0.002, 1, 1, 0.5, temperature=0), torch.zeros(1)
    for _ in range(100):
        sampler.step()
    return theta.item()


def settled():
    theta = torch.zeros(200_000)
    for _ in range(20):
        theta = 0.6 * theta + 0.4 * torch.randn_like(theta)
    return theta.var()


def followed():
    target, online = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    target.weight.data.fill_(0), online.weight.data.fill_(1)
    for _ in range(2):
        byol.ema_update(target, online, 0.75)
    return target.weight.item()


def chance():
    ranks = {0, 1, 2, 3, 4}
    pairs = itertools.combinations(ranks, 2)
    return statistics.pstdev(ood.auroc([*ranks - {*pair}], [*pair]) for pair in pairs)


TRIANGLE = torch.cat([at_angle(degrees) for degrees in (0, 120, 240)])
EXAMPLES = {  # for each question, the last number of its example
    "byol": [
        lambda: slope(lambda p: byol.regression_loss(p, at_angle(0)), [[3.0, 4]], 1),
        lambda: byol.regression_loss(tensor([[0.9, 0.3]]), at_angle(0)),
        lambda: math.log(0.5, 0.8),
    ],
    "simclr": [
        lambda: anchors_loss(tensor([0.9, 0.1, -0.4]), 10),
        lambda: simclr.nt_xent(TRIANGLE, TRIANGLE, 1),
        lambda: -slope(lambda cosines: anchors_loss(cosines, 0.5), [0.8, 0, 0], 0),
    ],
    "ood": [
        lambda: ood.nll(ood.marginalize(tensor([[[0.8, 0.2]], [[0.2, 0.8]]]).log()), [0]),
        lambda: ((torch.rand(20_000, 400) < 0.8).float().mean(dim=1) - 0.8).abs().mean(),
        lambda: ood.mutual_information(99 * torch.eye(4)[:, None]),
    ],
    "csghmc": [
        settled,
        shrunk,
        lambda: torch.cosine_similarity(tensor([1.0, 0]), tensor([0.9**6, 0.4]), dim=0),
    ],
    "frechet": [
        lambda: statistics.fmean(frechet.frechet_distance(*x) for x in torch.randn(999, 2, 100, 2)),
        lambda: ood.auroc(torch.randn(99_999), torch.randn(99_999) + 1),
        lambda: frechet.frechet_distance(
            *tensor([[3.0, -3, 3, -3], [0, 0, 2, -2]]).repeat(1, 999)[..., None]
        ),
    ],
    "crosssiam": [
        followed,
        chance,
        lambda: (
            -crosssiam.four_pair_loss(
                *tensor([[0.04, 0.28], [0.04, 0.28], [1, 0], [-0.96, 0.28]])[:, None]
            )
        ),
    ],
}


@pytest.mark.parametrize("week", EXAMPLES)
def test_each_question_has_its_facts_and_a_right_example(week):
    handout = (ROOT / f"course/{week}.md").read_text("utf-8")
    assert handout.count("- *You need:*") == 3
    for example, compute in zip(
        re.findall(r"\*An example:\* (.*)", handout), EXAMPLES[week], strict=True
    ):
        stated, digits = re.findall(r"(\d+\.(\d+))", example)[-1]
        assert float(compute()) == pytest.approx(float(stated), abs=0.6 * 10 ** -len(digits)), (
            example
        )


def test_week_6s_starter_code_shows_the_step_at_which_the_leak_arrives(capsys):
    (code,) = re.findall(
        r"(?s)```python\n(.*?)```", (ROOT / "course/crosssiam.md").read_text("utf-8")
    )
    exec(code, {})
    gaps = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert [gap > 0 for gap in gaps] == [False, True, True, True]
