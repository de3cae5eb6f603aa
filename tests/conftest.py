"""What all tests share: a seed, one thread, no network, and the command at a tiny scale."""

import json
import os
import re
import socket
import time

import pytest
import torch
from helpers import TINY, Copy, write_npz

import evaluate
from ssl_harness.report import figures
from ssl_harness.work import edits

torch.set_num_threads(1)  # tiny tensors gain nothing from more
os.environ["OMP_NUM_THREADS"] = "1"  # so that the processes that tests start round alike
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # so that "auto" is float32 on every CPU, as on record


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch):
    torch.manual_seed(0)
    look_up = socket.getaddrinfo

    def loopback_only(host, *rest, **named):
        if host != "127.0.0.1":
            raise socket.gaierror("the tests are offline")
        return look_up(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(autouse=True)
def as_the_command(monkeypatch):
    """A test is a program, which would reuse nothing. Here it counts as `python evaluate.py`."""
    monkeypatch.setattr(edits, "is_program", lambda *_: False)
    monkeypatch.setattr(edits, "_start", time.time)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    if item.get_closest_marker("mps") and not torch.backends.mps.is_available():
        pytest.skip("no Apple GPU")


class Command:
    """evaluate.py in this process, on 48 tiny images. Later flags override the tiny settings."""

    def __init__(self, folder, monkeypatch, capsys):
        self.monkeypatch, self.capsys, self.render = monkeypatch, capsys, figures.render
        self.data, self.ood = write_npz(folder / "toy.npz"), write_npz(folder / "odd.npz", seed=1)
        self.out, self.cache = folder / "out", folder / "cache"

    def arguments(self, line, *more, local=True):
        sources = ["--data", self.data] if local else []
        sources += ["--ood", self.ood] if local and "--ood" not in more else []
        words = [*TINY.split(), *sources, "--out", self.out, "--data-dir", self.cache]
        return [str(word) for word in (*words, *line.split(), *more)]

    def __call__(self, line="", *more, local=True, draw=False, out=None):
        """Returns the rows of results.json. Drawing is slow, so it is done on request."""
        out = out or self.out
        self.monkeypatch.setattr(
            figures, "render", self.render if draw else lambda *_: {"png": b""}
        )
        assert evaluate.main(self.arguments(line, *more, "--out", out, local=local)) == 0
        self.printed = self.capsys.readouterr().out
        if "--dry-run" not in line:
            self.results = json.loads((out / "results.json").read_bytes())
            return self.results["rows"]

    def fails(self, line="", *more, **named):
        """Returns the one message of a command that must exit with status 2."""
        with pytest.raises(SystemExit) as stop:
            self(line, *more, **named)
        self.printed, message = self.capsys.readouterr()
        assert stop.value.code == 2
        message = re.sub(r"\r.*\n", "", message)  # a download's bar
        assert message.startswith("error: ") and message.count("\n") == 1
        return message

    def in_a_copy(self, copy, line, *more, **named):
        """The same, by the copy's evaluate.py in a process of its own."""
        self.printed = copy(*self.arguments(line, *more), **named)
        return json.loads((self.out / "results.json").read_bytes())["rows"]

    def saved(self, pattern="*.pt"):
        """When each file of a pre-training was written."""
        files = [*self.out.glob(f"work/{pattern}"), *self.out.glob(f"encoders/*/{pattern}")]
        assert files or pattern != "*.pt", "nothing is stored where it is looked for"
        return {file: file.stat().st_mtime_ns for file in files}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    return Command(tmp_path, monkeypatch, capsys)


@pytest.fixture
def clone(tmp_path):
    return Copy(tmp_path / "clone")
