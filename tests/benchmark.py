"""Pre-training speed: python tests/benchmark.py [--device D] [--short] [--json] [--count] [--host].

--loop [OTHER] times the wait between an edit and its number, beside another copy of the project.
Each contender trains for an epoch in turn, round after round, so that a machine's moods fall on
all alike. A ratio is the median over the rounds of that round's ratio.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import host_share
from helpers import Chain, make_job

from ssl_harness.device import choose_device, describe_device
from ssl_harness.errors import UserError, clear_failures
from ssl_harness.networks import build_encoder
from ssl_harness.options.experiments import BBYOL, CROSSSIAM, MATCHED, PARASIAM
from ssl_harness.precision import autocast_dtype
from ssl_harness.views import view_size
from ssl_harness.whitening import whiten

RESNET = {"encoder": "resnet18-shallow", "fold_encoder": "resnet18-shallow", "view_scale": 0.75}
RESNET |= {"batch_size": 256, "fold_batch_size": 256, "max_crop": 0.8}
# name -> its preset, on a CPU the steps in an epoch and the rounds, and its changes to the preset
ENCODERS = {
    "quick-cpu": ("quick-cpu", 20, 15, {}),
    "resnet18": ("quick-gpu", 5, 5, RESNET),
    "quick-gpu": ("quick-gpu", 5, 5, {}),
    "quick-small-gpu": ("quick-small-gpu", 5, 5, {}),
    "speedrun": ("speedrun", 5, 2, {}),
    "wide": ("quick-cpu", 20, 15, {"widths": (64, 128, 2048), "hidden": 64}),
    "long": ("long", 20, 15, {}),
}
RATIOS = {  # of the first contender's speed to the second's
    "peer_ratio": ("BBYOL", "lightly"),
    "ceiling_share": ("BBYOL", "ceiling"),
    "csghmc_over_sgd_time": ("SGD", "BBYOL"),
    "crosssiam_over_parasiam_time": ("ParaSiam", "CrossSiam"),
}
LOOP = "p1 --quick --data shapes --train-limit 500 --epochs 4 --cycle-epochs 1 --no-reseed"
LOOP += " --methods BBYOL"
THREADS = torch.get_num_threads()
METHODS = {
    "BBYOL": BBYOL,
    "ceiling": BBYOL,
    "SGD": MATCHED,
    "ParaSiam": PARASIAM,
    "CrossSiam": CROSSSIAM,
}


def workload(name, encoder, device):
    """A preset's own pre-training on noise, with one epoch to a cycle. Speed ignores content."""
    preset, steps, _, changes = ENCODERS[encoder]
    steps = steps if device.type == "cpu" else 50
    overrides = {"epochs": 10_000, "fold_epochs": 5_000, "cycle_epochs": 1, "min_steps": 3}
    method, given = METHODS.get(name, BBYOL), overrides | changes | {"preset": preset}
    return make_job(method, steps * make_job(method, **given).settings.batch_size, 32, **given)


def ours(name, encoder, device):
    """The product's own loop. Returns a function that trains an epoch, and counts its images."""
    chain, epochs = Chain(workload(name, encoder, device), device), itertools.count()
    views = chain.views
    ready = list(views.epoch(0)) if name == "ceiling" else None
    return lambda: (
        len(chain.train(ready or views.epoch(next(epochs)))) * views.share * views.n_folds
    )


def lightly(encoder, device, workers, threads):
    """lightly's BYOL recipe, with our encoder, views and precision."""
    import peer

    job = workload("lightly", encoder, device)
    run, pixels = job.runs[0], job.train.x
    views = view_size(32, run.view_scale), run.jitter, (run.min_crop, run.max_crop)
    loader = peer.view_loader(pixels, run.batch_size, *views, workers, device.type == "cuda")
    backbone = build_encoder(run.encoder, run.widths)
    if run.whiten:
        whiten(backbone, pixels)
    backbone.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())  # suits its layout
    dtype = autocast_dtype(device, run.precision)
    model = peer.BYOL(backbone, run.hidden, run.output, run.tau).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.06, 0.9)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def train():
        torch.set_num_threads(threads)  # fewer leave its workers more room
        peer.train_epoch(model, optimizer, loader, dtype=dtype, scaler=scaler)
        torch.set_num_threads(THREADS)
        return len(pixels)

    return train


def speed(train, device):
    """Images a second over one epoch."""
    start, images = time.perf_counter(), train()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return images / (time.perf_counter() - start)


def best_peer(encoder, device, short):
    """lightly at its fastest number of workers and of threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = sorted({min(count, cores) for count in ((4, 16) if short else (0, 1, 2, 4, 8, 16))})
    threads = {1, max(THREADS // 2, 1), THREADS} if device.type == "cpu" else {1}
    speeds = {}
    for setting in itertools.product(workers, sorted(threads)):
        train = lightly(encoder, device, *setting)
        speed(train, device)  # to warm up
        speeds[setting] = statistics.median(speed(train, device) for _ in range(1 if short else 3))
    best = max(speeds, key=speeds.get)
    return lightly(encoder, device, *best), dict(zip(("workers", "threads"), best, strict=True))


class Counter(TorchDispatchMode):
    """Counts the operations that compute, each of which a GPU must be told to launch."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **(kwargs or {}))


def operations(encoder, device):
    """In a BBYOL step, views included, before the noise begins; and its GFLOP for each image."""
    chain = Chain(workload("BBYOL", encoder, device), device)
    views = chain.views.epoch(0)
    chain.train(itertools.islice(views, 1))
    with Counter() as counter:
        chain.train(itertools.islice(views, 1))
    with FlopCounterMode(display=False) as arithmetic:
        chain.train(itertools.islice(views, 1))
    gflop = arithmetic.get_total_flops() / chain.views.share / 1e9
    print(f"{encoder}: {counter.count} operations in a BBYOL step; {gflop:.4g} GFLOP an image")
    return counter.count, gflop


def peak_memory(name, encoder, device):
    """MB, in a process of its own: the card's on CUDA, else the process's. None on Windows."""
    device = choose_device(str(device))[0]
    train = (
        lightly(encoder, device, 0, THREADS) if name == "lightly" else ours(name, encoder, device)
    )
    speed(train, device)
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated() / 1e6)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)


def race(encoder, device, short, names, memory):
    rounds, setting = 2 if short else ENCODERS[encoder][2], {}
    contenders = {name: ours(name, encoder, device) for name in METHODS if name in names}
    if "lightly" in names and find_spec("lightly"):
        contenders["lightly"], setting = best_peer(encoder, device, short)
    speeds = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            measured = speed(contenders[name], device)
            speeds[name] += [measured] if turn else []  # round 0 warms up

    def ratio(a, b):
        return statistics.median(x / y for x, y in zip(speeds[a], speeds[b], strict=True))

    print(f"\n{encoder:<12}{'images/s':>9}{'least':>8}{'most':>8}{'peak MB':>9}")
    found = {}
    for name, values in speeds.items():
        median, low, high = statistics.median(values), min(values), max(values)
        print(f"{name:<12}{median:>9.0f}{low:>8.0f}{high:>8.0f}{memory.get(name) or '-':>9}")
        found[name] = {"median": median, "least": low, "most": high, "peak_mb": memory.get(name)}
    ratios = {name: ratio(*pair) for name, pair in RATIOS.items() if set(pair) <= speeds.keys()}
    print(*(f"{name} {value:.3f}" for name, value in ratios.items()), sep="; ")
    count, gflop = operations(encoder, device)
    best = {f"peer_{name}": value for name, value in setting.items()}
    about_peer = f"lightly is fastest with {setting}" if setting else "without lightly"
    print(f"{rounds} rounds; {about_peer}", flush=True)
    return ratios | best | {"operations": count, "gflop": gflop, "images_per_second": found}


def time_the_host():
    """The GPU's tour, and then the same command again. Each has a process of its own."""
    print(f"{'':<14}{'host s':>8}{'card s':>8}{'host GB':>9}{'card GB':>9}{'images encoded':>16}")
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with pool, tempfile.TemporaryDirectory() as out:
        for name in "the tour", "given again":
            found = pool.apply(host_share.measure, [out]).values()
            print("{:<14}{:>8.0f}{:>8.0f}{:>9.1f}{:>9.1f}{:>16,}".format(name, *found), flush=True)
    print("'card s' is this CPU's time for the work that a card would get, without the networks.")


def time_the_loop(others):
    """The shortest useful command, from its start to its exit. A first round warms the caches."""
    seconds = {folder: [] for folder in (Path(__file__).resolve().parents[1], *others)}
    for _, folder in itertools.product(range(6), seconds):
        with tempfile.TemporaryDirectory() as out:
            start, command = time.perf_counter(), [sys.executable, folder / "evaluate.py"]
            subprocess.run([*command, *LOOP.split(), "--out", out], check=True, capture_output=True)
            seconds[folder].append(time.perf_counter() - start)
    for folder, (_, *timed) in seconds.items():
        print(f"{statistics.median(timed):.1f} s ({min(timed):.1f}-{max(timed):.1f})  {folder}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cuda, mps or cpu (default: the best there is)")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    parser.add_argument("--encoders", nargs="+", choices=ENCODERS, default=list(ENCODERS)[:2])
    everyone = [*METHODS, "lightly"]
    parser.add_argument("--only", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--short", action="store_true", help="two rounds, and no peak memory")
    parser.add_argument("--count", action="store_true", help="only count a step's work")
    parser.add_argument("--host", action="store_true", help="time the host's share of quick-gpu")
    parser.add_argument("--loop", nargs="*", type=Path, metavar="OTHER", help="time a tiny run")
    args = parser.parse_args()
    if args.loop is not None:
        return time_the_loop(args.loop)
    if args.host:
        return time_the_host()
    if args.count:
        for encoder in args.encoders:
            operations(encoder, torch.device("meta"))  # which computes nothing
        return
    if not (args.short or "lightly" not in args.only or find_spec("lightly")):
        raise UserError('the peer is missing: pip install ".[dev]"')
    device = choose_device(args.device)[0]
    print(f"{describe_device(device)}, torch {torch.__version__}", flush=True)
    # Memory comes first: a child's peak starts at its parent's, which is still small.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = {
            encoder: {n: pool.apply(peak_memory, (n, encoder, device)) for n in args.only}
            for encoder in ([] if args.short else args.encoders)
        }
    found = {
        name: race(name, device, args.short, args.only, memory.get(name, {}))
        for name in args.encoders
    }
    if args.json:
        headline = {k: v for k, v in found.get("quick-cpu", {}).items() if isinstance(v, float)}
        print(json.dumps(headline | {"device": describe_device(device), "encoders": found}))


if __name__ == "__main__":
    with clear_failures():
        main()
