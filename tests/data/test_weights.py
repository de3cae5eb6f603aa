"""--weights and load_encoder: files as other code saves them."""

import argparse

import pytest
import torch
from helpers import fine_tunings, parse, pictures, plan_of
from safetensors.torch import save_file
from torch import nn

from ssl_harness import build_encoder, load_encoder, whiten
from ssl_harness.data.weights import read_weights
from ssl_harness.errors import UserError


def test_a_renamed_key_is_named(run, tmp_path):
    state = build_encoder("small", (4, 8)).state_dict()
    state["bn1.gamma"] = state.pop("bn1.weight")
    torch.save(state, tmp_path / "weights.pt")
    message = run.fails("p1 --weights", tmp_path / "weights.pt")
    assert "lacks 'bn1.weight'" in message and "unknown 'bn1.gamma'" in message


def test_a_weights_file_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "wb")

    torch.save({"conv1.weight": Trap()}, tmp_path / "weights.pt")
    with pytest.raises(UserError, match="not a plain state dict"):
        read_weights(tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


def test_safetensors_are_read_and_half_of_one_is_named(tmp_path):
    state, path = build_encoder("small", (4, 8)).state_dict(), tmp_path / "w.safetensors"
    save_file(state, path)
    torch.testing.assert_close(load_encoder(path).state_dict(), state)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(UserError, match="w.safetensors"):
        load_encoder(path)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def start_of(run, path, line="p1"):
    plan = plan_of(run.arguments(line, "--weights", path))
    return plan.jobs[0].weights, plan.jobs[0].runs[0].encoder, " ".join(plan.sources.notes)


CHECKPOINTS = {  # the prefix of the encoder `a` -> a checkpoint with it, and with another, `b`
    "module.": lambda a, b: prefixed("module.", a),
    "_orig_mod.": lambda a, b: prefixed("_orig_mod.", a | {"head.weight": torch.ones(2, 8)}),
    "state_dict.backbone.": lambda a, b: {
        "epoch": 3,
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}, "param_groups": [{}]},
        "state_dict": prefixed("momentum_backbone.", b) | prefixed("backbone.", a),
    },
    "model.module.encoder_q.": lambda a, b: {
        "model": prefixed("module.encoder_k.", b)
        | prefixed("module.encoder_q.", a | {"fc.0.weight": torch.ones(2, 8)})
    },
    "net.": lambda a, b: prefixed("net.", a) | {"online_encoder": {"net": a}, "key_encoder": b},
    "1.": lambda a, b: [{"epoch": 3}, a],
    "student.": lambda a, b: {"teacher": b, "student": a},
}


@pytest.mark.parametrize("prefix", CHECKPOINTS)
def test_the_encoder_is_found_in_a_checkpoint_and_named(run, tmp_path, prefix):
    a, b = (build_encoder("small", (4, 8)).state_dict() for _ in range(2))
    torch.save(CHECKPOINTS[prefix](a, b), path := tmp_path / "last.ckpt")
    weights, encoder, notes = start_of(run, path)
    torch.testing.assert_close(weights, a)
    torch.testing.assert_close(load_encoder(path).state_dict(), a)
    assert encoder == "small" and f"took the encoder under '{prefix}'" in notes


def test_a_checkpoint_that_cannot_be_used_names_the_cause(run, tmp_path):
    state, path = build_encoder("small", (4, 8)).state_dict(), tmp_path / "last.ckpt"
    other = build_encoder("small", (4, 8)).state_dict()
    for content, flags, cause in (
        ({"left": state, "right": other}, "", "several encoders, under 'left.', 'right.'"),
        ({"model": state, "args": argparse.Namespace()}, "", "the object argparse.Namespace"),
        (state | {"bn0.bias": torch.full((4,), torch.nan)}, "", "not finite, in 'bn0.bias'"),
        (state, "--encoder pooled", "Without --encoder and --widths, the file decides"),
        (build_encoder("small", (4, 8, 8)).state_dict(), "--encoder small", "'conv2.weight'"),
    ):
        torch.save(content, path)
        assert cause in run.fails(f"p1 {flags} --weights", path)


def test_a_resnets_file_decides_the_encoder_even_with_numbered_layers(run, tmp_path):
    resnet, path = build_encoder("resnet18"), tmp_path / "model.pt"
    torch.save(prefixed("backbone.", nn.Sequential(*resnet).state_dict()), path)
    weights, encoder, _ = start_of(run, path)
    torch.testing.assert_close(weights, resnet.state_dict())
    assert encoder == "resnet18"
    assert "encoder" not in parse(run.arguments("simclr --weights", path)).overrides


def test_a_resnet_from_photos_gets_large_images_and_small_steps_in_p1_alone(tmp_path):
    resnet, path = build_encoder("resnet18"), tmp_path / "start.pt"
    for size in 128, 32:  # one that is whitened is ours
        torch.save(resnet.state_dict(), path)
        request = parse(["--quick", "--weights", path])
        settings = request.settings("p1")[0]
        assert (settings.image_size, settings.lr < 0.01) == (size, size == 128)
        assert request.settings("p2")[0].image_size == 32
        whiten(resnet, pictures(8, 32)[0])


def test_kept_norms_stay_as_they_are_through_every_stage(run, tmp_path):
    torch.save(state := build_encoder("small", (4, 8)).state_dict(), path := tmp_path / "start.pt")
    members = fine_tunings(run.monkeypatch)
    run("p1 --methods BBYOL --keep-norms --finetune-lr 0.1 --weights", path)
    tuned = members[0].state_dict()
    for name in "bn1.running_mean", "bn1.weight", "conv1.weight":
        assert tuned[f"0.{name}"].equal(state[name]) == name.startswith("bn")


def test_a_dead_filter_behind_a_kept_norm_stays_silent(run, tmp_path):
    """timm's ResNet-18 has eight, and waking them wrecks its features."""
    state = build_encoder("small", (4, 8)).state_dict()
    state["conv0.weight"][0], state["bn0.running_var"][0], state["bn0.bias"][0] = 0, 0, 0.5
    torch.save(state, path := tmp_path / "start.pt")
    members = fine_tunings(run.monkeypatch)
    run("p1 --methods BBYOL --keep-norms --finetune-lr 0.1 --weights", path)
    tuned = members[0].state_dict()
    encoder = build_encoder("small", (4, 8)).eval()
    encoder.load_state_dict({name[2:]: value for name, value in tuned.items() if name[0] == "0"})
    maps = encoder[:2](torch.randn(5, 3, 16, 16))
    assert maps[:, 0].unique().tolist() == [0.5] and maps[:, 1].std() > 0.01
