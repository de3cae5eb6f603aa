"""Which device --device means, how it is made ready, and where images and networks lie."""

import ctypes
import itertools
import platform
import re
import shutil
import sys
from importlib.metadata import version

import torch
from torch import Tensor, nn

from .errors import UserError

INSTALL = "Install torch and torchvision with a command from pytorch.org/get-started."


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


def choose_device(name: str | None) -> tuple[torch.device, str]:
    """The named device, or the best there is: CUDA, then Apple's MPS, then the CPU.

    With it comes the reason, if an NVIDIA card seems to be there and is left idle.
    """
    if name is not None:
        return prepare(name), ""
    if torch.backends.mps.is_available() and not torch.cuda.is_available():
        return prepare("mps"), ""
    try:
        return prepare("cuda"), ""
    except UserError as error:
        has_card = torch.cuda.is_available() or shutil.which("nvidia-smi")
        return prepare("cpu"), f"the GPU is idle, because {error}" if has_card else ""


def prepare(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d?))?", name):
        raise UserError(f"unknown device '{name}'. Known: cuda, mps, cpu, or cuda:N for one GPU.")
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("torch finds no Apple GPU (MPS) here. Pass --device cpu.")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            advice = f"On Windows, pip's default torch has no CUDA. {INSTALL}"
            if cuda := torch.version.cuda:
                advice = f"It needs a visible card, and a driver for CUDA {cuda}."
            raise UserError(f"torch {torch.__version__} finds no CUDA GPU. {advice}")
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"no {name}: the last GPU is cuda:{torch.cuda.device_count() - 1}.")
        try:
            torch.cuda.set_device(device.index or 0)
            try_a_kernel(device)
        except RuntimeError as error:
            cause, advice = str(error).partition("\n")[0], "Is another program using it?"
            if "kernel image" in cause:
                advice = (
                    f"{INSTALL} A GTX 10xx, P100 or V100 needs torch 2.14, built for CUDA 12.6."
                )
            raise UserError(f"torch cannot run on this card ({cause}). {advice}") from None
        torch.backends.cudnn.benchmark = True  # shapes repeat, so autotuning pays
    if device.type == "cpu" and sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        # Linux's allocator gives each step's activations back, and pays to get them again.
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD: let it keep up to 1 GB
        ctypes.CDLL(None).mallopt(-3, 32 * 2**20)  # M_MMAP_THRESHOLD, at the most that it allows
    return device


def try_a_kernel(device: torch.device) -> None:
    """torch calls a card available even if the installed build has no code for it."""
    torch.ones(1, device=device).add(1).item()


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = f", threads: {torch.get_num_threads()}" if device.type == "cpu" else ""
    return f"{device} ({platform.machine()}{threads})"


def environment(device: torch.device) -> dict[str, str]:
    """What computes a result. It is stored with each."""
    versions = {"torch": str(torch.__version__), "torchvision": version("torchvision")}
    machine = {"system": platform.system(), "python": platform.python_version()}
    return {"device": describe_device(device), **machine, **versions}
