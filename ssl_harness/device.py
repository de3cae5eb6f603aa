"""Which device runs the work, at what precision, and how images and gradients get through it."""

import ctypes
import platform
import re

import torch
from torch import Tensor

from .errors import UserError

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


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last is faster, but has given wrong BatchNorm gradients on Apple GPUs."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def autocast_dtype(device: torch.device, precision: str) -> torch.dtype:
    """'auto' is bfloat16 where native (Ampere on), float16 on older CUDA GPUs, else float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


class Shelf:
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


class Stepper:
    """Backward pass and update, with loss scaling under float16, and no wait for the host.

    `GradScaler.step` asks the host whether the gradient overflowed, and if so skips the update,
    which would leave the sampler a step behind its cycle. Here an overflowed gradient is zeroed
    on the device instead: the schedule advances, and the momentum coasts for that step.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.optimizer = optimizer
        self.scaler = torch.amp.GradScaler(device.type, 2.0**12, enabled=dtype == torch.float16)

    def __call__(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer)
            groups = self.optimizer.param_groups
            grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
            overflowed = ~torch.nn.utils.get_total_norm(grads).isfinite()
            for grad in grads:
                grad.masked_fill_(overflowed, 0)
        self.optimizer.step()
        self.scaler.update()
