"""torchvision's ResNet-18, set up for a short run on small images. It is in neither paper."""

from typing import Any

import torchvision
from torch import nn


def start_shallow(resnet: Any) -> Any:
    """Let most layers begin as the identity, since a deep network learns little in a short run."""
    for block in resnet.modules():
        if isinstance(block, torchvision.models.resnet.BasicBlock):
            if block.downsample is None:
                nn.init.constant_(block.bn2.weight, 0.1)  # the shortcut carries the features
            else:
                nn.init.dirac_(block.conv2.weight).data *= 2**0.5  # as long as its random filters
    return resnet
