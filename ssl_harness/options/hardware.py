"""Which device --device means, and how it is made ready."""

import ctypes
import platform
import re

import torch

from ..errors import UserError

CUDA_HELP = (
    "On Windows, pip's default torch has no CUDA: install torch and torchvision with the command "
    "from pytorch.org/get-started. Or pass --device cpu."
)


def pick_device(name: str | None) -> torch.device:
    """The named device, or the best there is: CUDA, then Apple's MPS, then the CPU."""
    if name is None:
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d?))?", name):
        raise UserError(f"unknown device '{name}'. Known: cuda, mps, cpu, or cuda:N for one GPU.")
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("torch finds no Apple GPU (MPS) here. Pass --device cpu.")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise UserError(f"torch {torch.__version__} finds no CUDA GPU. {CUDA_HELP}")
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"no {name}: the last GPU is cuda:{torch.cuda.device_count() - 1}.")
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = True  # shapes repeat, so autotuning pays
    if device.type == "cpu":
        keep_freed_memory()
    return device


def keep_freed_memory() -> None:
    """Linux's allocator returns each step's activations to the system, and pays to get them back.

    Let it keep up to 1 GB instead.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 32 * 2**20)  # the most that it allows


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = f", threads: {torch.get_num_threads()}" if device.type == "cpu" else ""
    return f"{device} ({platform.machine()}{threads})"
