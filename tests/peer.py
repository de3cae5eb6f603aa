"""BYOL and SimCLR as the library lightly trains them, with its transforms, heads and losses.

benchmark.py and published.py set our own training beside these.
"""

import copy
import os

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # some versions would call home on import

import torch
from lightly.loss import NegativeCosineSimilarity, NTXentLoss
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead, SimCLRProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch import nn


class Pictures(torch.utils.data.Dataset):
    """Images in memory, handed to a transform one by one, as torchvision's CIFAR10 does."""

    def __init__(self, pixels, transform):
        self.pixels, self.transform = pixels.numpy(), transform

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, i):
        return self.transform(Image.fromarray(self.pixels[i]))


def view_loader(pixels, batch_size, size, jitter, crops, workers, pin_memory=False):
    """Batches of two views, with the kinds of change that ours have: there is no blur."""
    transform = SimCLRTransform(size, cj_strength=jitter, gaussian_blur=0.0)
    for view in transform.transforms:  # lightly has no argument for the largest crop
        view.transform.transforms[0].scale = crops
    return torch.utils.data.DataLoader(
        Pictures(pixels, transform),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=pin_memory,
    )


class BYOL(nn.Module):
    def __init__(self, encoder, hidden, output, tau):
        super().__init__()
        self.online = nn.Sequential(encoder, BYOLProjectionHead(encoder.width, hidden, output))
        self.predictor = BYOLPredictionHead(output, hidden, output)
        self.target = copy.deepcopy(self.online)
        deactivate_requires_grad(self.target)
        self.criterion = NegativeCosineSimilarity()
        self.tau = tau

    def forward(self, x1, x2):
        update_momentum(self.online, self.target, m=self.tau)
        p1, p2 = self.predictor(self.online(x1)), self.predictor(self.online(x2))
        z1, z2 = self.target(x1).detach(), self.target(x2).detach()
        return (self.criterion(p1, z2) + self.criterion(p2, z1)) / 2


class SimCLR(nn.Module):
    def __init__(self, encoder, hidden, output, temperature):
        super().__init__()
        self.online = nn.Sequential(encoder, SimCLRProjectionHead(encoder.width, hidden, output))
        self.criterion = NTXentLoss(temperature)

    def forward(self, x1, x2):
        return self.criterion(self.online(x1), self.online(x2))


def train_epoch(model, optimizer, loader, scheduler=None, dtype=torch.float32, scaler=None):
    device = next(model.parameters()).device
    scaler = scaler or torch.amp.GradScaler(device.type, enabled=False)
    model.train()
    for views in loader:
        x1, x2 = (view.to(device, non_blocking=True) for view in views)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(x1, x2)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
