"""The host's share of the tour `quick-gpu`, at its real sizes. tests/benchmark.py --host runs it.

The real command runs on a pretend GPU, with noise in place of CIFAR-10 and SVHN. The training steps
and the encoders' arithmetic are left out. What remains is timed in two parts: the host's, which no
card speeds up, and what the card is given, which this CPU computes in its place.
"""

import contextlib
import io
import time
import weakref

import psutil
import pytest
import torch
from pretend_gpu import PretendGpu

import csghmc
import evaluate
from course.grader._device import is_there, tensors_in
from ssl_harness import augment, finetuning, networks, probing
from ssl_harness.data import sources
from ssl_harness.data.images import Split

SIZES = {"cifar10": {"train": 50_000, "test": 10_000}, "svhn": {"test": 26_032}}


class TimedGpu(PretendGpu):
    """It sorts the time of every operation, and follows both memories."""

    def __init__(self, patch):
        super().__init__("rtx", patch)
        self.on_card = self.left_out = 0.0  # seconds; the second includes this bookkeeping
        self.card_bytes = self.card_peak = self.host_peak = 0
        self.encoded = 0  # images, outside of training
        self.known, self.process = weakref.WeakSet(), psutil.Process()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        start = time.perf_counter()
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        given = {is_there(tensor) for tensor in tensors_in(args, kwargs)}
        is_plain = True not in given and not kwargs.get("device") and name != "to"

        begun = time.perf_counter()
        if is_plain:
            result = function(*args, **kwargs)
        else:
            result = super().__torch_function__(function, types, args, kwargs)
        seconds = time.perf_counter() - begun

        made = tensors_in(result) or (tensors_in(args[:1]) if name == "__setitem__" else [])
        sides = given | {is_there(tensor) for tensor in made}
        is_copy = name in ("to", "cpu", "copy_", "__setitem__") and len(sides) > 1
        for_the_host = seconds if True not in sides or is_copy else 0  # it waits for a copy
        for_the_card = seconds - for_the_host if seconds > 3e-4 else 0  # less is bookkeeping
        self.note_memory(made)
        self.on_card += for_the_card
        self.left_out += time.perf_counter() - start - for_the_host - for_the_card
        return result

    def note_memory(self, tensors):
        large = [tensor for tensor in tensors if tensor.nbytes > 10**6]
        for storage in (tensor.untyped_storage() for tensor in large if is_there(tensor)):
            if storage not in self.known:
                self.known.add(storage)
                self.card_bytes += storage.nbytes()
                weakref.finalize(storage, self.release, storage.nbytes())
        if large:
            self.card_peak = max(self.card_peak, self.card_bytes)
            self.host_peak = max(self.host_peak, self.process.memory_info().rss - self.card_bytes)

    def release(self, size):
        self.card_bytes -= size

    def leaving_out(self, function):
        def untimed(*arguments, **named):
            start, before = time.perf_counter(), (self.on_card, self.left_out)
            result = function(*arguments, **named)
            self.on_card, self.left_out = before[0], before[1] + time.perf_counter() - start
            return result

        return untimed


def noise_named(name, *_):
    def split(kind, n):
        def read(index, size):
            random = torch.Generator().manual_seed(n)
            return torch.randint(
                256, (len(index), size, size, 3), generator=random, dtype=torch.uint8
            )

        files = [f"{kind}[{i}]" for i in range(n)]
        return Split(files, lambda: 32, read, torch.arange(n) % 10, [*"0123456789"])

    return {kind: lambda _, kind=kind, n=n: split(kind, n) for kind, n in SIZES[name].items()}


def leave_out_the_networks(patch, gpu):
    """Each stand-in returns something of the right size, on the right device."""
    mixing = torch.randn(32, 4096)

    def features(encoder, x):
        gpu.encoded += len(x)
        return (x[:, 0, 0] @ mixing[: x.shape[3], : encoder.width].to(x.device)).relu_()

    def sample(model, sampler, views, K, done, watch):
        for k, (x1, _) in enumerate(views, done + 1):
            watch(x1.new_ones((), dtype=torch.float32))
            if csghmc.is_sample(k, K):
                yield networks.copy_to(model.encoder, x1.device).eval()

    def views(_, pixels, choices):
        return [pixels[:, :1].permute(0, 3, 1, 2).float()] * 2

    def head(x, y, classes, *_):
        return {"weight": 0.02 * torch.randn(classes, x.shape[1]), "bias": torch.zeros(classes)}

    stand_ins = [
        (networks.Encoder, "forward", features),
        (augment.Augmenter, "__call__", views),
        (csghmc.CSGHMC, "temperatures", lambda _: torch.ones(2)),
        (finetuning, "train_epoch", lambda *_: torch.ones(1)),
        (probing, "fit_head", head),
        ("ssl_harness.export.logistic", "fit", head),
    ]
    for owner, name, function in stand_ins:
        target = [f"{owner}.{name}"] if isinstance(owner, str) else [owner, name]
        patch.setattr(*target, gpu.leaving_out(function))
    patch.setattr(csghmc, "sample", sample)
    patch.setattr(sources, "read_named", noise_named)
    patch.setattr("ssl_harness.work.edits.is_program", lambda *_: False)  # as the command


def measure(out, *flags):
    """Run the tour into `out`. Give it a process of its own, since the imports count too."""
    process, printed = psutil.Process(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch:
        gpu = TimedGpu(patch)
        leave_out_the_networks(patch, gpu)
        imports, start = sum(process.cpu_times()[:2]), time.perf_counter()
        with gpu, contextlib.redirect_stdout(printed):
            evaluate.main(["--preset", "quick-gpu", "--device", "cuda", "--out", str(out), *flags])
    seconds = imports + time.perf_counter() - start
    return {
        "host_seconds": seconds - gpu.on_card - gpu.left_out,
        "card_seconds": gpu.on_card,
        "host_gb": gpu.host_peak / 1e9,
        "card_gb": gpu.card_peak / 1e9,
        "encoded": gpu.encoded,
    }
