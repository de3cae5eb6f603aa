"""model.pt, and the `predict` command, after the training images are gone."""

import csv
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pictures, scenes, write_folder, write_npz
from PIL import Image

import evaluate
import ood
from ssl_harness import build_encoder, embed, load_model, networks, prediction
from ssl_harness.data import batches
from ssl_harness.errors import UserError
from ssl_harness.export import model as stored_model
from ssl_harness.export import predict as command

CLASSES = ["=1+1", "train", "猫"]
NUMBERS = "confidence", "entropy", "mutual_information"


def table(folder):
    with open(folder / "predictions.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def assert_same_answers(ours, theirs):
    assert [line["prediction"] for line in ours] == [line["prediction"] for line in theirs]
    for a, b in zip(ours, theirs, strict=True):
        assert [float(a[n]) for n in NUMBERS] == pytest.approx(
            [float(b[n]) for n in NUMBERS], abs=1e-5
        )


@pytest.fixture
def predict(run, tmp_path):
    """Trains on a folder, keeps only its test images and model.pt, and returns the command."""
    names = [f"{s}/{c}/{i}.jpg" for s in ("train", "test") for i in range(8) for c in CLASSES]
    write_folder(tmp_path / "photos", names, size=11)
    run("p1 --methods BBYOL --data", tmp_path / "photos")
    theirs = table(run.out)[:24]
    shutil.move(run.out / "model.pt", tmp_path)
    shutil.move(tmp_path / "photos/test", tmp_path / "new")
    for gone in run.out, tmp_path / "photos":
        shutil.rmtree(gone)

    def command(source, *flags, model=tmp_path / "model.pt", out=tmp_path / "answers"):
        words = ["predict", source, "--model", model, "--out", out, "--device", "cpu", *flags]
        try:
            assert evaluate.main([*map(str, words)]) == 0
        except SystemExit as stop:
            assert stop.code == 2
            return run.capsys.readouterr().err
        command.printed = run.capsys.readouterr().out
        return table(out)

    command.of_the_run, command.theirs = run.printed, theirs
    return command


def test_its_predictions_and_scores_are_the_runs_own(predict, tmp_path, run, monkeypatch):
    monkeypatch.setattr(command.figures, "render", run.render)
    monkeypatch.setattr(batches, "BATCH", 5)
    lines = predict(tmp_path / "new")
    assert_same_answers(lines, predict.theirs)
    assert [line["label"] for line in lines] == [line["label"] for line in predict.theirs]
    accuracy, nll = re.search(r"Test accuracy (\S+), NLL (\S+)\.", predict.of_the_run).groups()
    found = re.search(r"24 labelled images: accuracy (\S+), NLL (\S+)\. ", predict.printed)
    assert found[1] == accuracy and float(found[2]) == pytest.approx(float(nll), abs=0.006)
    with Image.open(tmp_path / "answers/certainty.png") as sheet:
        assert sheet.convert("L").entropy() > 0.5

    found = load_model(tmp_path / "model.pt").predict(tmp_path / "new")
    assert [name.replace("=", "'=") for name in found.prediction] == [
        x["prediction"] for x in lines
    ]
    assert found.entropy.tolist() == pytest.approx([float(x["entropy"]) for x in lines], abs=1e-5)
    assert found.unfamiliar.int().tolist() == [int(x["unfamiliar"]) for x in lines]


def test_every_kind_of_source_gives_the_same_answers(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH", 7)
    expected, files = predict(tmp_path / "new"), sorted(tmp_path.glob("new/*/*"))
    assert predict(shutil.make_archive(tmp_path / "new", "zip", tmp_path / "new")) == expected
    assert_same_answers(predict(files[9]), expected[9:10])
    x, y = np.stack([Image.open(file) for file in files]), np.arange(24) // 8
    for arrays in (
        {"images": x, "labels": y, "classes": CLASSES},
        {"x_test": x.transpose(0, 3, 1, 2) / 255, "y_test": np.array(CLASSES)[y]},
        {"x": np.asfortranarray(x), "y": 2 - y, "classes": CLASSES[::-1]},
    ):
        np.savez_compressed(tmp_path / "new.npz", **arrays)
        assert_same_answers(lines := predict(tmp_path / "new.npz"), expected)
        assert [line["label"] for line in lines] == [line["label"] for line in expected]
    np.savez(tmp_path / "new.npz", x=x, y=y)  # numbers that may mean other classes
    assert {line["label"] for line in predict(tmp_path / "new.npz")} == {""}
    assert "accuracy" not in predict.printed and "Without a label: 24 in" in predict.printed
    entropy = load_model(tmp_path / "model.pt").predict(x).entropy.tolist()
    assert entropy == pytest.approx([float(line["entropy"]) for line in expected], abs=1e-5)


@pytest.mark.parametrize(
    "path, split, label",
    [
        ("cat/1.png", "", "cat"),
        ("holiday/cat/dog/1.png", "", "cat"),
        ("train/1.png", "", "train"),
        ("train/cat/1.png", "train", "cat"),
        ("train/train/1.png", "train", "train"),
        ("a/seg_test/train/2019/1.png", "seg_test", "train"),
        ("test/lion/1.png", "test", ""),
        ("cafe\u0301/cat", "", "caf\u00e9"),
    ],
)
def test_a_label_is_a_folder_that_is_named_like_a_class(path, split, label):
    classes = {"cat", "dog", "train", "caf\u00e9"}
    assert batches.meaning(tuple(path.split("/")), classes) == (split, label)


def test_an_unreadable_file_is_named_and_costs_no_other_result(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH", 2)
    expected, whole = predict(tmp_path / "new"), (tmp_path / "new/猫/0.jpg").read_bytes()
    broken = {"0.png": b"", "1.jpg": whole[:100], "2.HEIC": b"ftyp", "猫/4b.jpg": b"no"}
    for name, content in broken.items():
        (tmp_path / "new" / name).write_bytes(content)
    assert_same_answers(lines := predict(tmp_path / "new", "--embeddings"), expected)
    assert re.findall(r"skipped: cannot read (\S+\w)", predict.printed) == [*broken]

    model, features = (
        load_model(tmp_path / "model.pt"),
        np.load(tmp_path / "answers/embeddings.npy"),
    )
    assert features.shape == (24, 2, 8) and lines[20]["file"] == "猫/4.jpg"
    (batch,) = model.batches(tmp_path / "new/猫/4.jpg")
    for number, member in enumerate(model.members):
        np.testing.assert_allclose(
            features[20, number], embed(member[0], batch.pixels)[0], atol=1e-5
        )
    with pytest.warns(UserWarning, match="skipped"):
        assert len(model.predict(tmp_path / "new").files) == 24
    predict(tmp_path / "new/猫/4.jpg")
    assert not (tmp_path / "answers/embeddings.npy").exists()
    assert "no image that can be read" in predict(tmp_path / "new/0.png")


def test_what_could_spoil_the_accuracy_is_said(predict, tmp_path):
    expected = [line["label"] for line in predict(tmp_path / "new")]
    assert "33.3% are of the commonest class" in predict.printed
    shutil.copytree(tmp_path / "new", tmp_path / "outer/猫")
    assert [line["label"] for line in predict(tmp_path / "outer")] == expected
    write_folder(tmp_path / "new", ["猫/masks/1.png", "Train/1.png"])
    Image.new("L", (8, 8)).save(tmp_path / "new/猫/masks/1.png")
    predict(tmp_path / "new")
    assert (
        "skipped 1 masks" in predict.printed and "Without a label: 1 in Train/" in predict.printed
    )
    np.savez(tmp_path / "dark.npz", x=np.full((2, 8, 8), 9, np.uint8))
    predict(tmp_path / "dark.npz")
    assert "nearly black" in predict.printed


def test_a_large_array_is_never_held_whole(predict, tmp_path):
    np.savez(tmp_path / "large.npz", x=np.full((3000, 64, 64), 200, np.uint8))  # 12 MB
    tracemalloc.start()
    count = sum(len(batch.files) for batch in batches.batches_of(tmp_path / "large.npz", 8, []))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < 6e6


def test_mistakes_are_named_and_replace_nothing(predict, tmp_path):
    new, content = tmp_path / "new", torch.load(tmp_path / "model.pt", weights_only=True)
    assert (content["format"], content["classes"], len(content["members"])) == (3, CLASSES, 2)
    other = tmp_path / "other.pt"
    for saved, cause in (
        (build_encoder("small").state_dict(), "An encoder.pt has no classes"),
        (content | {"format": 4}, "has format 4"),
        (
            content | {"encoder": {"name": "pooled", "widths": [4, 6]}},
            "not the one that was trained",
        ),
        (content | {"encoder": {"name": "lenet", "widths": []}}, "unknown encoder 'lenet'"),
    ):
        torch.save(saved, other)
        assert cause in predict(new, model=other)
    other.write_bytes(b"no")
    assert "damaged" in predict(new, model=other)
    assert "does not exist" in predict(tmp_path / "nowhere")
    assert len(predict(new, out=new / "answers")) == len(predict(new, out=new / "answers")) == 24


def test_after_training_on_clips_it_marks_about_5_percent_of_new_scenes(run):
    x, new = scenes(150, 16), scenes(300, 16)
    frames = (x.repeat(6, 1, 1, 1) + 2 * torch.randn(900, 16, 16, 3)).byte()
    np.savez(run.data, images=frames, labels=torch.arange(900) % 2)
    run("p1 --methods Random --image-size 16 --widths 16 64 --labels 0.1")
    model = load_model(run.out)
    assert model.unfamiliar["fixed_on"] == "30 different test images"
    assert 0.005 < model.predict(new.byte()).unfamiliar.float().mean() < 0.2


def test_with_too_few_test_images_nothing_is_called_unfamiliar_and_no_verdict_is_given(
    run, tmp_path
):
    run("p1 --methods Random BBYOL")
    assert "too few images to say" in run.printed
    assert not re.search(r"  (better|worse|no clear difference)", run.printed)
    assert "alarm" not in run.printed and not re.search(r"\d ± \d", run.printed)
    evaluate.main(f"predict {run.ood} --model {run.out} --out {tmp_path} --device cpu".split())
    assert "only 12 different test images, too few" in run.capsys.readouterr().out
    assert {line["unfamiliar"] for line in table(tmp_path)} == {""}


@pytest.mark.parametrize("line", ["p2 --methods CrossSiam", "p1 --methods BYOL --encoder mine"])
def test_probes_of_folds_and_an_encoder_of_ones_own_are_models_too(run, monkeypatch, line):
    dense = lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 6))  # noqa: E731
    monkeypatch.setitem(networks.ENCODERS, "mine", dense)
    run(line)
    found = load_model(run.out / "model.pt").predict(np.load(run.data)["x_test"])
    expected = [float(line["entropy"]) for line in table(run.out)[:12]]
    assert found.entropy.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_model_that_would_predict_otherwise_is_not_left_behind(run, monkeypatch):
    run("p1 --methods BBYOL")
    new_networks = evaluate.new_networks

    def with_another_layer(*given):
        nets = new_networks(*given)
        nets[0][0].append(torch.nn.Sigmoid())
        return nets

    monkeypatch.setattr(evaluate, "new_networks", with_another_layer)
    run("p1 --methods BBYOL --retrain")
    assert "there is no model.pt" in run.printed
    with pytest.raises(UserError, match="does not exist"):
        load_model(Path(run.out))


def test_the_model_marks_noise_and_holds_no_images_own_features(run):
    x, y = pictures(40, seed=3)
    write_npz(run.data, n=60, x_test=x, y_test=y)
    run("p1 --methods BBYOL --widths 8 128")
    model, x = load_model(run.out), np.load(run.data)["x_train"]
    noise = np.random.default_rng(0).integers(0, 2, (12, 8, 8, 3), np.uint8) * 255
    assert model.predict(noise).unfamiliar.sum() >= 10
    trained, new = (model.predict(images).distance for images in (x, pictures(300, seed=4)[0]))
    assert ood.auroc(trained, new) < 0.7  # with the features themselves it is 1
    rows = (part["axes"] for summary in model.known for part in summary)
    assert {len(axes) for axes in rows} == {3}


def test_the_summary_gives_the_mahalanobis_distance():
    scales = torch.tensor([9.0, 5, 2, 2, 2, 2]) / 100  # the last four have one variance
    z = torch.randn(20_000, 6) * scales
    new = 5 * scales * torch.eye(6)
    found = stored_model.distance(new, stored_model.summary_of(z))
    assert found.tolist() == pytest.approx([5] * 6, rel=0.03)


def test_the_export_survives_rounding_that_depends_on_the_batch(run, monkeypatch):
    """As TF32 does."""
    rows = prediction.as_rows
    monkeypatch.setattr(prediction, "as_rows", lambda z, n: rows(z, n) * (1 + 0.1 * (n > 16)))
    x, y = pictures(40, seed=3)
    write_npz(run.data, x_test=x, y_test=y)
    run("p1 --methods BBYOL --finetune-epochs 10")
    assert (run.out / "model.pt").exists()
