import json

import pytest
import torch
import torchvision
from helpers import Chain, flat, make_job

from ssl_harness import build_encoder, load_encoder
from ssl_harness.data.weights import read_weights
from ssl_harness.errors import UserError
from ssl_harness.options.experiments import BBYOL, BSIMCLR, CROSSSIAM


@pytest.mark.parametrize("name, side", [("resnet18", 1), ("resnet18-cifar", 4)])
def test_each_paper_gets_its_own_stem(name, side):
    x = torch.randn(2, 3, 32, 32)
    for layer in list(build_encoder(name))[:-1]:
        x = layer(x)
    assert x.shape == (2, 512, side, side)


@pytest.mark.parametrize("method", [BBYOL, BSIMCLR, CROSSSIAM], ids=lambda method: method.name)
def test_the_networks_of_the_paper_preset_take_a_real_step(method):
    chain = Chain(make_job(method, n=4, size=32, preset="paper"))
    before = flat(chain.encoder)
    assert chain.train().isfinite()
    after = flat(chain.encoder)
    assert len(after) > 11e6 and after.isfinite().all() and not after.equal(before)


def test_a_resnet_passes_between_us_and_torchvision(tmp_path):
    theirs = torchvision.models.resnet18().eval()
    torch.save(theirs.state_dict(), tmp_path / "weights.pt")
    ours, x = load_encoder(tmp_path / "weights.pt"), torch.randn(2, 3, 64, 64)
    theirs.fc = torch.nn.Identity()
    torch.testing.assert_close(ours(x), theirs(x))
    theirs.load_state_dict(ours.state_dict(), strict=True)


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


def test_safetensors(tmp_path):
    w = torch.randn(2, 3)
    header = {"__metadata__": {}, "w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}
    text = json.dumps(header).encode()
    (tmp_path / "w.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + w.numpy().tobytes()
    )
    assert read_weights(tmp_path / "w.safetensors")["w"].equal(w)
