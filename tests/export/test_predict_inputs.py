"""`predict` drops no input unnamed, overwrites nothing of yours, and trusts no model.pt."""

import csv
import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
from helpers import load, pictures, write_folder, write_npz
from PIL import Image

import evaluate
from ssl_harness import load_model, networks
from ssl_harness.errors import UserError

NAMES = ["cat", "dog", "fox"]


PHOTOS = [f"{name}/{i}.png" for name in NAMES for i in range(5)]


@pytest.fixture
def command(run, tmp_path, monkeypatch):
    """Trains on labels 1, 2 and 3. The function that it returns gives all that a command prints."""
    monkeypatch.chdir(tmp_path)
    labels = {"y_train": 1 + np.arange(48) % 3, "y_test": 1 + np.arange(12) % 3}
    write_npz(run.data, classes=NAMES, **labels)
    write_folder(tmp_path / "new", PHOTOS)
    run("p1 --methods BBYOL")

    def command(line, status=0):
        words = line.split() + ["--model", "out", "--device", "cpu"] * line.startswith("predict")
        try:
            assert evaluate.main([*words, "--out", "answers"]) == status
        except SystemExit as stop:
            assert stop.code == status
        return "".join(run.capsys.readouterr())

    return command


def column(name):
    with open("answers/predictions.csv", encoding="utf-8-sig", newline="") as file:
        return [line[name] for line in csv.DictReader(file)]


@pytest.mark.parametrize(
    "labels, names, meant",
    [
        ([1, 2], NAMES, ["cat", "dog"]),
        ([3, 3], NAMES, ["fox", "fox"]),
        ([0, 2], NAMES, ["cat", "fox"]),  # no training label is 0, so this file counts from there
        ([1, 2], ["fox", "cat"], ["fox", "cat"]),
    ],
)
def test_an_array_with_fewer_classes_keeps_the_training_files_meaning(
    command, labels, names, meant
):
    np.savez("few.npz", x=pictures(2)[0], y=labels, classes=names, ids=[7, 8])
    assert "skipped the arrays ids" in command("predict few.npz")
    assert column("label") == meant


def test_palette_images_get_the_answers_of_their_files(command, tmp_path):
    files = sorted(tmp_path.glob("new/*/*"))
    for i, file in enumerate(files):
        Image.open(file).resize((9 + i, 12)).convert("P").save(file)
    model = load_model("out")
    found, expected = model.predict([*map(Image.open, files)]), model.predict("new")
    assert found.log_probs.equal(expected.log_probs)


@pytest.mark.parametrize(
    "line, name",
    [
        ("predict new", "predictions.csv"),
        ("predict new", "certainty.png"),
        ("predict new --embeddings", "embeddings.npy"),
        ("compare out", "comparison.csv"),
        ("compare out", "comparison.png"),
    ],
)
def test_an_output_that_differs_is_kept(command, tmp_path, line, name):
    command(line), command(line)
    assert not (tmp_path / "answers/reports").exists()
    path = tmp_path / "answers" / name
    path.write_bytes(mine := path.read_bytes().replace(b"\r\n", b",mine\r\n") + b"more")
    command(line.removesuffix(" --embeddings"))
    assert (tmp_path / "answers/reports/0001" / name).read_bytes() == mine


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_whatever_is_left_out_of_a_source_is_named_and_counted(command, tmp_path):
    shutil.make_archive("all", "zip", "new")
    with zipfile.ZipFile("all.zip", "a") as archive:
        archive.write("new/dog/0.png", "cat/0.png")
        for name in "cat/more.zip", "clip.mp4", ".DS_Store":
            archive.writestr(name, "no image")
    said = command("predict all.zip")
    assert "Images classified: 15. Skipped as unreadable: 2." in said and "DS_Store" not in said
    for text in said, load("all.zip")[2]:
        assert "cat/0.png is in the zip again" in text and "cat/more.zip is an archive" in text
        assert "not images: clip.mp4" in text


def test_a_loop_of_links_and_a_closed_folder_cost_no_other_result(command, tmp_path, monkeypatch):
    (tmp_path / "new/loop").symlink_to("loop")
    scandir = os.scandir

    def closed(path):
        if str(path).endswith("fox"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", closed)
    said = command("predict new")
    assert "Images classified: 10. Skipped as unreadable: 2." in said
    assert "loop (" in said and "fox (Permission denied)" in said


def without_one_key(content):
    """Each key, however deep, with a copy that lacks it. A list's first item stands for all."""
    if isinstance(content, list):
        for key, rest in without_one_key(content[0]) if content else ():
            yield key, [rest, *content[1:]]
    for key in content if isinstance(content, dict) else ():
        yield key, {other: value for other, value in content.items() if other != key}
        for inner, rest in without_one_key(content[key]):
            yield f"{key}.{inner}", content | {key: rest}


def test_a_model_that_lacks_any_key_answers_as_before_or_is_refused(command, tmp_path):
    whole, refused = torch.load("out/model.pt"), set()
    expected = load_model("out").predict("new")
    for key, content in without_one_key(whole):
        torch.save(content, "out/model.pt")
        try:
            found = load_model("out").predict("new")
            assert found.log_probs.equal(expected.log_probs), key
            assert found.unfamiliar.equal(expected.unfamiliar), key
        except UserError as error:
            assert "model.pt" in str(error), key
            refused.add(key)
    assert {"classes", "format", "unfamiliar.threshold", "members.head.bias", "known"} <= refused


@pytest.mark.parametrize(
    "part, change",
    [
        ("preprocessing", {"size": 6000}),
        ("encoder", {"widths": [15000, 15000]}),
        ("encoder", {"widths": [8000] * 50}),
    ],
)
def test_a_models_limits_are_checked_before_anything_is_built(command, monkeypatch, part, change):
    content = torch.load("out/model.pt")
    torch.save(content | {part: content[part] | change}, "out/model.pt")
    monkeypatch.setattr(networks, "ENCODERS", {})
    assert "model.pt (its sizes are out of range)" in command("predict new", status=2)


@pytest.mark.parametrize(
    "edit",
    [
        lambda c: c["known"].clear(),
        lambda c: c["members"].pop(),
        lambda c: c["known"].pop(),
        lambda c: c.update(known=[known[:0] for known in c["known"]]),
        lambda c: c["preprocessing"].update(size=64),
        lambda c: c["preprocessing"].update(size=1),
        lambda c: c["members"][1]["head"]["bias"].fill_(torch.nan),
        lambda c: c["check"].update(logits=torch.zeros(5, 7)),
        lambda c: c["classes"].append("owl"),
    ],
)
def test_a_model_whose_parts_do_not_fit_together_is_refused(command, edit):
    edit(content := torch.load("out/model.pt"))
    torch.save(content, "out/model.pt")
    said = command("predict new", status=2)
    assert "model.pt" in said and "damaged" in said


def test_labels_that_could_count_from_1_are_refused(command):
    np.savez("few.npz", x=pictures(2)[0], y=[1, 2], classes=["bird", "cat", "dog"])
    assert "3 names for the labels 1, 2" in command("predict few.npz", status=2)


def test_hidden_entries_and_our_own_figures_are_named(command, tmp_path):
    (tmp_path / "new/cat").rename("new/.22 cal")
    write_folder(tmp_path / "new", ["certainty.png"])
    (tmp_path / "new/predictions.csv").write_text("mine", "utf-8")
    said = command("predict new")
    assert "Images classified: 10." in said and ".22 cal (hidden)" in said
    assert "certainty.png (ours)" in said


def test_a_zip_made_from_a_folder_above_is_read(command, tmp_path):
    with zipfile.ZipFile("up.zip", "w") as archive:
        for name in PHOTOS:
            archive.writestr(f"../new/{name}", (tmp_path / "new" / name).read_bytes())
    assert "Images classified: 15." in command("predict up.zip")


def test_an_array_file_is_not_called_a_damaged_image(command):
    np.save("x.npy", pictures(2)[0])
    assert "not an image, a folder, a .zip or an .npz" in command("predict x.npy", status=2)


def test_answers_inside_the_source_are_not_called_unreadable(command, run):
    line = "predict new --model out --out new/answers --embeddings --device cpu"
    for _ in range(2):
        evaluate.main(line.split())
        said = run.capsys.readouterr().out
        assert "classified: 15. Skipped as unreadable: 0." in said and "hidden" not in said


def test_a_model_loads_inside_the_callers_autocast(command):
    with torch.autocast("cpu", torch.bfloat16):
        assert load_model("out").classes == NAMES
