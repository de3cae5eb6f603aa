"""Mixed precision: which type a network trains in, and the loss scaling that float16 needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .errors import UserError
from .inputs import require

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
GROWTH_STEPS = 2000
# These report a T4's capability, but float16 is slow on them, and has given NaNs (pytorch#58123).
NO_TENSOR_CORES = r"GTX 16|\bMX ?\d|\bT\d{3,4}\b"


def autocast_dtype(device: torch.device, precision: str) -> torch.dtype:
    """'auto' is bfloat16 where it is native, float16 on older tensor cores, and else float32."""
    require(precision in PRECISIONS, f"a precision among {PRECISIONS}, not {precision!r}")
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cpu" and cpu_has_bfloat16():
        return torch.bfloat16
    if device.type != "cuda" or torch.version.hip:  # a Radeon's capability is on another scale
        return torch.float32
    generation = torch.cuda.get_device_capability(device)[0]
    if generation >= 8:
        return torch.bfloat16
    if generation < 7 or re.search(NO_TENSOR_CORES, torch.cuda.get_device_name(device)):
        return torch.float32
    return torch.float16


def is_slow_gpu(device: torch.device) -> bool:
    """Apple's GPUs, and cards without tensor cores, have no faster type than float32."""
    return device.type != "cpu" and autocast_dtype(device, "auto") == torch.float32


def cpu_has_bfloat16() -> bool:
    """Both the instructions and oneDNN's kernels for them. Without either, it is slow."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Real float32. From Ampere on, cuDNN would round a convolution's inputs to ten bits."""
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


class LossScaler:
    """Keeps small gradients from vanishing in float16. For other types it does nothing.

    Call `attach(loss)` before `loss.backward()`. Hooks scale the gradient up at the loss and down
    again at each weight, so a training loop stays ordinary, and sees true gradients.

    torch's GradScaler asks the host whether the gradient overflowed, and if so skips the update,
    which would leave the sampler a step behind its cycle. Here an overflowed gradient is zeroed
    on the device instead: the schedule advances, and the momentum coasts for that step.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.enabled, self.attached = dtype == torch.float16, False
        self.scale = scale = torch.full((), 2.0**12, device=device)
        self.sound_steps = torch.zeros((), device=device)  # since the scale last changed
        self.all_overflowed = torch.ones((), dtype=torch.bool, device=device)
        if self.enabled:
            for group in optimizer.param_groups:
                for weight in (weight for weight in group["params"] if weight.requires_grad):
                    weight.register_hook(lambda gradient: gradient / scale)
            optimizer.register_step_pre_hook(self.before_step)

    def attach(self, loss: Tensor) -> None:
        if self.enabled:
            loss.register_hook(lambda gradient: gradient * self.scale)
            self.attached = True

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Halve the scale after an overflow, and double it after a long time without one."""
        if not self.attached:  # torch runs the hook again when a step calls its parent's
            return
        self.attached = False
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        overflowed = ~torch.nn.utils.get_total_norm(gradients).isfinite()
        for gradient in gradients:
            gradient.masked_fill_(overflowed, 0)
        self.all_overflowed &= overflowed
        self.sound_steps.add_(1).masked_fill_(overflowed, 0)
        growth = torch.where(self.sound_steps == GROWTH_STEPS, 2.0, 1.0)
        self.scale.mul_(growth.masked_fill_(overflowed, 0.5))
        self.sound_steps.remainder_(GROWTH_STEPS)

    def check(self, name: str, finished: bool) -> None:
        """A few overflows are normal. If they never end, nothing trains, yet all looks well."""
        if self.enabled and (self.scale < 1 or (finished and self.all_overflowed)):
            raise UserError(f"{name} keeps overflowing in float16. Set the precision to float32.")

    def state_dict(self) -> dict[str, Any]:
        """GradScaler's keys, which the stored checkpoints use."""
        state = {"scale": float(self.scale), "_growth_tracker": int(self.sound_steps)}
        fixed = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": GROWTH_STEPS}
        return state | fixed if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # empty if it was saved on a device that needs no loss scaling
            self.scale.fill_(state["scale"])
            self.sound_steps.fill_(state["_growth_tracker"])
