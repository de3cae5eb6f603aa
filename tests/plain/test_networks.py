import pytest
import torch
import torchvision
from helpers import CPU, Chain, flat, make_job

from ssl_harness import build_encoder, load_encoder, load_samples
from ssl_harness.networks import new_classifier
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


@pytest.mark.parametrize("size", [8, 20, 33])
def test_the_fast_pooled_encoder_is_the_pooled_one(size):
    x, found = torch.randn(3, 3, size, size).double(), []
    for name in "pooled", "pooled-fast":
        torch.manual_seed(1)
        encoder = build_encoder(name, (6, 5, 7, 9)).double()
        z = encoder(x)
        gradients = torch.autograd.grad(z.square().sum(), [*encoder.parameters()])
        found.append((encoder.state_dict(), z, gradients))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("size, dtype", [(16, torch.float32), (20, torch.bfloat16)])
def test_a_cpu_leaves_bfloat16_where_a_map_is_smaller_than_a_stride(size, dtype):
    """At 16 pixels, a ResNet's last stage halves a map that has only one position."""
    options = {"encoder": "resnet18", "view_scale": 1.0, "precision": "bfloat16"}
    chain = Chain(make_job(BBYOL, n=4, size=size, **options))
    classifier = new_classifier(chain.encoder, size, 2, CPU, precision=torch.bfloat16)
    for encoder in chain.encoder, classifier[0]:
        assert encoder.is_safe_for(torch.zeros(2, 3, size, size)) == (dtype == torch.bfloat16)
        assert encoder.precision == torch.bfloat16


@pytest.mark.filterwarnings("ignore")  # of jit's age
def test_a_traced_sample_gives_what_its_plain_layers_give():
    encoder, (x, other) = load_samples()[-1], torch.randn(2, 4, 3, 32, 32)
    encoder(x)
    assert not vars(x)
    traced = torch.jit.trace(encoder, x)
    torch.testing.assert_close(traced(other), torch.nn.Sequential(*encoder)(other))
