import pytest
import torch
from helpers import CPU, make_job, values, write_npz

from evaluate import assemble
from ssl_harness.options.experiments import BBYOL, BYOL
from ssl_harness.work import downstream
from ssl_harness.work.downstream import (
    apply,
    embed,
    finetune,
    labelled_subset,
    predict,
    probe,
    saved_encoder,
    spread,
)
from ssl_harness.work.pretrain import pretrain
from ssl_harness.work.store import Store
from ssl_harness.work.training import Lab


@pytest.fixture
def trained(tmp_path):
    job = make_job(BBYOL, probe_epochs=30, finetune_epochs=8)
    lab = Lab(Store(tmp_path), CPU)
    pretrain(lab, job.runs[0], "", job.inputs.train.pixels, assemble)
    return lab, job, job.members[0], job.inputs.train


def test_encoding_moves_no_statistic_and_ignores_the_batch(trained):
    lab, _, member, train = trained
    encoder = saved_encoder(lab, member).train()
    together = apply(encoder, train.pixels[:8], CPU)
    alone = torch.cat([apply(encoder, image[None], CPU) for image in train.pixels[:8]])
    torch.testing.assert_close(together, alone)
    saved = lab.store.load_encoder(member)
    assert all(value.equal(saved[name]) for name, value in encoder.state_dict().items())


def test_evaluation_returns_every_row(trained):
    lab, _, member, train = trained
    assert len(embed(lab, member, train.pixels.repeat(86, 1, 1, 1)[:4097])) == 4097


def test_classifiers_learn_and_leave_the_snapshot_as_it_was(trained):
    lab, job, member, train = trained
    before = embed(lab, member, train.pixels)
    finetune(lab, job.finetuning(member, 1.0), "", train)
    probe(lab, job.probe(member), train)
    for classifier in (job.probe(member), job.finetuning(member, 1.0)):
        assert (predict(lab, classifier, train).argmax(dim=1) == train.y).float().mean() > 0.9
    head = lab.store.load(lab.store.path(job.probe(member)))["head"]
    expected = before @ head["weight"].T + head["bias"]
    torch.testing.assert_close(predict(lab, job.probe(member), train).float(), expected)


def test_fine_tuning_keeps_the_epoch_with_the_best_held_out_loss(trained, monkeypatch):
    lab, job, member, train = trained
    spec, margins = job.finetuning(member, 1.0), iter([1, 2, 5, 3, 1, 4, 2, 0])
    right = torch.eye(3)[train.y[labelled_subset(train.y, spec)[1]]]
    monkeypatch.setattr(downstream, "apply", lambda *_: right * next(margins))
    finetune(lab, spec, "", train)
    assert lab.store.load(lab.store.path(spec))["epoch"] == 2


def test_labelled_subsets_are_shared_nested_and_miss_no_class():
    y = torch.tensor([0] * 200 + [1] * 40 + [2])[torch.randperm(241)]

    def subset(method, share):
        job = make_job(method)
        return [s.tolist() for s in labelled_subset(y, job.finetuning(job.members[-1], share))]

    fit, held = subset(BBYOL, 0.1)
    assert [fit, held] == subset(BYOL, 0.1) and not set(fit) & set(held)
    assert y[fit + held].bincount().tolist() == [20, 4, 1] and set(y[fit].tolist()) == {0, 1, 2}
    assert set(fit + held) < set(sum(subset(BBYOL, 0.25), []))


def test_test_labels_choose_nothing(run, tmp_path):
    run("p1 --methods BBYOL --finetune-epochs 3")
    before = run.saved("finetuning-*")
    write_npz(run.data, y_test=[0] * 12)
    run("p1 --methods BBYOL --finetune-epochs 3")
    assert len(before) == 2 and run.saved("finetuning-*") == before


def test_spread_is_1_for_healthy_vectors_and_0_for_constant_ones():
    assert spread(torch.randn(2000, 64)) == pytest.approx(1, abs=0.01)
    assert spread(torch.ones(2000, 64)) < 1e-5


def test_collapse_gets_a_warning(run, monkeypatch):
    run("p2 --methods CrossSiam")
    assert "collapsed" not in run.printed
    monkeypatch.setattr(downstream, "embed", lambda lab, member, pixels: torch.ones(len(pixels), 8))
    run("p2 --methods ParaSiam")
    assert "warning: ParaSiam, k = 2, seed 0 has collapsed" in run.printed
    assert "has collapsed" in (run.out / "report.md").read_text("utf-8")


def test_the_test_images_given_as_ood_score_one_half(run, tmp_path):
    copy = write_npz(tmp_path / "copy.npz")
    rows = run("p1 --methods BBYOL --image-size 12", "--ood", copy)
    assert [row["value"] for row in rows if row["metric"].startswith("auroc")] == [0.5] * 5
    assert values(rows, metric="entropy") == values(rows, metric="ood_entropy")
