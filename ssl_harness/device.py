"""Images and networks on a device."""

import itertools

import torch
from torch import Tensor, nn


def device_of(module: nn.Module) -> torch.device:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last is faster, but has given wrong BatchNorm gradients on Apple GPUs."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


class DeviceImages:
    """uint8 images, on the device if they fill under a third of its free memory, else on the host.

    Index it with a tensor that lies on `home`, and the batch arrives on the device.
    """

    def __init__(self, pixels: Tensor, device: torch.device) -> None:
        self.device = device
        self.home = device if self.fits(pixels.nbytes) else torch.device("cpu")
        self.pixels = pixels.to(self.home)

    def fits(self, size: int) -> bool:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # or what an earlier run has released would count as used
            return 3 * size < torch.cuda.mem_get_info()[0]
        return self.device.type != "mps" or 3 * size < torch.mps.recommended_max_memory()

    def __getitem__(self, index: Tensor) -> Tensor:
        batch = self.pixels.index_select(0, index)
        if self.device.type == "cuda" and not batch.is_cuda:
            return batch.pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)
