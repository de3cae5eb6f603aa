"""The control for averaging: one encoder, fine-tuned with several seeds."""

import torch
from helpers import pictures, steps_taken

from ssl_harness import build_encoder, finetune, finetuning
from ssl_harness.report.tables import select
from ssl_harness.work import extras


def test_a_member_has_its_own_head_and_batches_of_the_same_labelled_images(monkeypatch):
    seen, train_epoch = [], finetuning.train_epoch

    def spy(model, optimizer, scaler, images, y, order, rates):
        seen.append((images.pixels, model[1].weight.clone(), order))
        return train_epoch(model, optimizer, scaler, images, y, order, rates)

    monkeypatch.setattr(finetuning, "train_epoch", spy)
    encoder, (x, y) = build_encoder("small", (4, 8)), pictures(60)
    for member in {}, {"member": 0}, {"member": 1}, {"member": 2}:
        finetune(encoder, x, y, labels=0.5, epochs=1, **member)
    alike = [[*map(torch.equal, seen[i], seen[i + 1])] for i in range(3)]
    assert alike == [[True, True, True], [True, False, False], [True, False, False]]


def nll(rows, method):
    (row,) = select(rows, method=method, metric="nll")
    return row["value"], row["members"]


def test_the_control_adds_one_fine_tuning_for_each_further_member(run, monkeypatch):
    steps = steps_taken(monkeypatch)
    before = run("p1 --methods BBYOL --no-reseed")
    model, without = (run.out / "model.pt").read_bytes(), len(steps) - 6  # six pre-train
    steps.clear()
    rows = run("p1 --methods BBYOL")
    assert len(steps) == without + 3 and (run.out / "model.pt").read_bytes() == model
    assert [row for row in rows if row["method"] != "BBYOL reseeded"] == before
    assert nll(rows, "BBYOL reseeded")[1] == 2 and "vs one fine-tuned 2 times" in run.printed
    assert len({nll(rows, f"BBYOL{end}")[0] for end in ("", " ENS", " reseeded")}) == 3


def test_equal_samples_with_their_own_seeds_are_the_control(run):
    still = "p1 --methods BBYOL --lr 1e-30 --temperature 0 --keep-norms --finetune-lr 0.1 --weights"
    torch.save(build_encoder("small", (4, 8)).state_dict(), path := run.out.with_name("start.pt"))
    rows = run(still, path)
    assert nll(rows, "BBYOL ENS") != nll(rows, "BBYOL reseeded")
    rows = run(still, path, "--own-seeds")
    assert nll(rows, "BBYOL ENS") == nll(rows, "BBYOL reseeded")


def test_the_start_is_reseeded_too_and_all_members_share_one_chosen_rate(run):
    chosen, choose = [], extras.choose_rate
    run.monkeypatch.setattr(
        extras, "choose_rate", lambda *a, **k: chosen.append(1) or choose(*a, **k)
    )
    rows = run("reseeding --methods Random --finetune-rates 0.01 0.1")
    assert nll(rows, "Random reseeded")[1] == 2
    assert len(chosen) == len(select(rows, metric="finetune_lr")) == 1
