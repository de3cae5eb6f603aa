"""Three cards, with their drivers' answers. course/grader/_device.py keeps the tensors apart."""

import torch

from course.grader._device import CPU, Pretend

CARDS = {  # the kind of device, its name and its capability
    "t4": ("cuda", "Tesla T4", (7, 5)),
    "rtx": ("cuda", "NVIDIA GeForce RTX 3050", (8, 6)),
    "apple": ("mps", "", ()),
}
Generator = torch.Generator


class GpuGenerator(Generator):
    pretends = True

    def __new__(cls, device="cpu"):
        return Generator() if torch.device(device) == CPU else super().__new__(cls)

    def __init__(self, device="cpu"):
        pass


class PretendGpu(Pretend):
    """`dtypes` are those of every autocast on the card so far."""

    def __init__(self, card, monkeypatch):
        kind, name, capability = CARDS[card]
        super().__init__(kind)
        self.dtypes = set()
        torch.optim.SGD([torch.ones(1)])  # its first use imports code that asks for real devices
        autocast = torch.autocast
        driver = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_name": lambda *_: name,
            "get_device_capability": lambda *_: capability,
            "mem_get_info": lambda: (3 * 2**30, 4 * 2**30),
            "recommended_max_memory": lambda: 5 * 2**30,
            "is_current_stream_capturing": lambda: False,
            "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
            **dict.fromkeys(("set_rng_state", "set_device", "empty_cache"), lambda *_: None),
        }
        for function, answer in driver.items():
            monkeypatch.setattr(getattr(torch, kind), function, answer, raising=False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: kind == "mps")
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # so that it is put back
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr(torch, "Generator", GpuGenerator)

        def on_the_cpu(device_type, dtype=None, **options):
            if device_type != "cpu" and options.get("enabled", True):
                self.dtypes.add(dtype)
            return autocast("cpu", dtype, **options)

        monkeypatch.setattr(torch, "autocast", on_the_cpu)
