"""The encoder resnet18-shallow: how it starts, and that it is still torchvision's."""

import pytest
import torch
import torchvision
from torch import nn

from ssl_harness import build_encoder


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return build_encoder("resnet18-shallow").double()


def test_most_layers_pass_their_input_on(encoder):
    x = torch.rand(8, 128, 4, 4).double()
    first, second = encoder.layer2
    assert torch.cosine_similarity(first.conv2(x), x).min() > 0.999
    assert (second(x) - x).norm() < 0.3 * x.norm()


def test_the_last_halving_treats_all_positions_alike(encoder):
    x, block = torch.rand(8, 256, 2, 2).double(), encoder.layer4[0]
    torch.testing.assert_close(block(x.flip(2, 3)), block(x))
    assert not block(x.flip(1)).allclose(block(x))


@pytest.mark.parametrize("size", [(8, 8), (24, 24), (32, 16), (32, 48), (64, 64)])
def test_skipping_the_padding_changes_no_feature_and_no_gradient(encoder, size):
    for weight in encoder.parameters():  # so that no two taps are equal
        weight.data += 0.01 * torch.randn_like(weight)
    theirs, x = torchvision.models.resnet18().double(), torch.randn(4, 3, *size).double()
    theirs.fc = nn.Identity()
    theirs.load_state_dict(encoder.state_dict())

    def answers(network):
        z = network(x)
        return z, torch.autograd.grad(z.square().sum(), [*network.parameters()])

    torch.testing.assert_close(answers(encoder), answers(theirs))
