"""The rule that chooses a rate for fine-tuning."""

import pytest
import torch
from helpers import parse, pictures, steps_taken, values

from ssl_harness import build_encoder, choose_rate, finetune, finetuning
from ssl_harness.options.presets import PRESETS


def test_the_rate_is_neither_one_that_learns_nothing_nor_one_that_diverges():
    encoder = build_encoder("small", (4, 8))
    assert choose_rate(encoder, *pictures(96), [1e30, 0.05, 1e-9], epochs=3) == 0.05


def test_the_choice_reads_no_label_beyond_its_share_and_judges_on_others_than_it_fits(monkeypatch):
    (x, y), seen, predict = pictures(96), {}, finetuning.predict

    def note(name, function):
        def noting(network, pixels, *rest, **named):
            seen[name] = {image.numpy().tobytes() for image in pixels}
            return function(network, pixels, *rest, **named)

        return noting

    monkeypatch.setattr(finetuning, "finetune", note("fitted", finetune))
    monkeypatch.setattr(finetuning, "predict", note("judged", predict))
    choose_rate(build_encoder("small", (4, 8)), x, y, [0.1], labels=0.5, epochs=1, seed=3)
    allowed, _ = finetuning.labelled_subset(torch.tensor(y), 0.5, 0, 3)
    assert seen["fitted"] | seen["judged"] == {x[i].tobytes() for i in allowed}
    assert (len(seen["fitted"]), len(seen["judged"])) == (36, 12)


@pytest.mark.parametrize("method", ["Random", "BBYOL"])
def test_every_member_is_fine_tuned_at_the_reported_rate(run, monkeypatch, method):
    line = f"p1 --methods {method} --finetune-rates 1e-9 0.05"
    rows = run(line)
    assert values(rows, metric="finetune_lr") == [0.05]
    steps = steps_taken(monkeypatch)
    assert run(line) == rows and not steps
    assert values(run(f"p1 --methods {method} --finetune-lr 0.05"), metric="nll") == values(
        rows, metric="nll"
    )


def test_given_weights_get_the_rule_unless_a_rate_or_the_papers_preset_is_named(tmp_path):
    torch.save(build_encoder("small").state_dict(), tmp_path / "start.pt")

    def rates(line):
        request = parse([*line.split(), "--weights", str(tmp_path / "start.pt")])
        return request.settings("p1")[0].finetune_rates

    assert rates("--quick") == rates("--preset long") == PRESETS["long"].rates_for_weights != ()
    for line in "--preset long --finetune-lr 0.1", "--preset paper":
        assert rates(line) == (0,)
