"""The named data sets: small files in their real formats, served from this machine."""

import hashlib
import http.server
import io
import pickle
import shutil
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.io
from helpers import pictures, write_folder
from torchvision.datasets import CIFAR10, CIFAR100, STL10, SVHN

from ssl_harness.data import downloads
from ssl_harness.data.sources import Sources
from ssl_harness.errors import UserError

X, Y = pictures(24, size=32)
BIG = pictures(24, size=96)[0]


def md5(content):
    return hashlib.md5(content).hexdigest()


class Server:
    """Serves a folder, and points torchvision's classes at what it holds."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch, self.requests = folder, monkeypatch.setattr, []
        folder.mkdir()
        requests = self.requests

        class Handler(http.server.SimpleHTTPRequestHandler):
            def log_message(self, *_):
                requests.append(self.path)

        self.http = http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        threading.Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()

    def serve(self, name, content):
        (self.folder / name).write_bytes(content)
        return f"http://127.0.0.1:{self.http.server_port}/{name}"

    def archive(self, source, train, test, more):
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as tar:
            for name, data in (train | test | more).items():
                entry = tarfile.TarInfo(f"{source.base_folder}/{name}")
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
        self.patch(source, "url", self.serve(source.filename, content.getvalue()))
        self.patch(source, "tgz_md5", md5(content.getvalue()))
        for attribute, files in ("train_list", train), ("test_list", test):
            self.patch(source, attribute, [[name, md5(data)] for name, data in files.items()])

    def cifar(self, source, labels):
        def batch(rows):
            data = X[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
            return pickle.dumps({"data": data, labels: Y[rows].tolist()})

        meta = pickle.dumps({source.meta["key"]: ["a", "b", "c"]})
        self.patch(source, "meta", source.meta | {"md5": md5(meta)})
        train, test = {"train": batch(slice(18))}, {"test": batch(slice(18, 24))}
        self.archive(source, train, test, {source.meta["filename"]: meta})

    def cifar10(self):
        self.cifar(CIFAR10, "labels")

    def cifar100(self):
        self.cifar(CIFAR100, "fine_labels")

    def stl10(self):
        x, y = BIG.transpose(0, 3, 2, 1), (Y + 1).astype(np.uint8)  # by columns; labels from 1
        train = {"train_X.bin": x[:18], "train_y.bin": y[:18], "unlabeled_X.bin": x[:7]}
        test = {"test_X.bin": x[18:], "test_y.bin": y[18:]}
        train, test = ({name: a.tobytes() for name, a in part.items()} for part in (train, test))
        self.archive(STL10, train, test, {"class_names.txt": b"a\nb\nc\n"})

    def svhn(self):
        listed = {}
        for split, rows in ("train", slice(18)), ("test", slice(18, 24)):
            file, name = io.BytesIO(), f"{split}_32x32.mat"
            y = np.where(Y[rows] == 0, 10, Y[rows])[:, None]  # the digit 0 is called 10
            scipy.io.savemat(file, {"X": X[rows].transpose(1, 2, 3, 0), "y": y})
            listed[split] = [self.serve(name, file.getvalue()), name, md5(file.getvalue())]
        self.patch(SVHN, "split_list", listed)


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(tmp_path / "served", monkeypatch)
    yield server
    server.http.shutdown()
    server.http.server_close()


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn", "stl10"])
def test_each_is_downloaded_once_and_read_the_right_way_up(server, tmp_path, name):
    getattr(server, name)()
    train, test = Sources(tmp_path / "cache").labelled(name, 0, 0)
    assert (np.concatenate([train.x, test.x]) == (BIG if name == "stl10" else X)).all()
    assert [*train.y, *test.y] == Y.tolist() and server.requests
    server.requests.clear()
    assert Sources(tmp_path / "cache").labelled(name, 0, 0)[0].x.equal(train.x)
    assert not server.requests


def test_plain_quick_fetches_cifar10_and_only_the_test_set_of_svhn(run, server):
    server.cifar10(), server.svhn()
    rows = run("p1 --methods BBYOL", local=False)
    assert {(row["data"], row.get("ood")) for row in rows} == {
        ("cifar10", None),
        ("cifar10", "svhn"),
    }
    assert set(server.requests) == {"/cifar-10-python.tar.gz", "/test_32x32.mat"}


def test_pre_training_and_downstream_images_may_differ_in_size(run, server):
    server.stl10()
    run("p1 --methods BBYOL --image-size 0 --pretrain-data stl10")
    assert "stl10: 7 pre-training images (its unlabelled split only)" in run.printed
    assert "at 8 x 8 pixels" in run.printed


def test_offline_a_quick_run_says_so_and_goes_on_with_shapes(run):
    rows = run("p1 --methods Random --train-limit 100", local=False)
    assert f"save it as {run.cache / CIFAR10.filename}" in run.printed
    assert "going on with 'shapes'" in run.printed and "p1 on shapes: " in run.printed
    assert {row["data"] for row in rows} == {"shapes"}
    assert {row["ood"] for row in rows if "ood" in row} == {"unseen-shapes"}


def test_a_quick_run_goes_on_if_the_foreign_images_break_off(run, server):
    server.cifar10(), server.svhn()
    served = server.folder / "test_32x32.mat"
    served.write_bytes(served.read_bytes()[:100])
    rows = run("p1 --methods Random", local=False)
    assert "going on with 'unseen-shapes' in place of svhn" in run.printed
    assert {row["ood"] for row in rows if "ood" in row} == {"unseen-shapes"}


def test_of_three_jobs_on_an_empty_folder_one_downloads_and_one_unpacks(server, tmp_path):
    server.cifar10()
    unpacked, unpack, together = [], downloads.unpack, threading.Barrier(3)

    def fetch(*given, fetch=downloads.fetch):
        together.wait(10)  # all have found the folder empty
        return fetch(*given)

    server.patch(downloads, "fetch", fetch)
    server.patch(downloads, "unpack", lambda archive: unpacked.append(archive) or unpack(archive))
    with ThreadPoolExecutor(3) as jobs:
        found = jobs.map(lambda _: Sources(tmp_path / "cache").labelled("cifar10", 0, 0), "abc")
    assert [len(train) for train, _ in found] == [18] * 3 and len(unpacked) == 1
    assert {path.name for path in tmp_path.glob("cache/c*")} == {
        CIFAR10.filename,
        CIFAR10.base_folder,
    }


@pytest.mark.parametrize("flags", ["--data cifar10", "--data shapes --ood svhn --train-limit 50"])
def test_a_named_source_is_never_replaced(run, flags):
    assert "cannot download" in run.fails(flags, local=False)


def test_with_data_and_no_ood_nothing_is_downloaded(run, server):
    server.svhn()
    run("p1 --methods Random --data", run.data, local=False)
    assert "unseen-shapes" in run.printed and "built in" in run.printed and not server.requests


def test_an_archive_put_there_by_hand_is_used_and_half_of_one_is_named(run, server):
    server.cifar10()
    whole, path = (server.folder / CIFAR10.filename).read_bytes(), run.cache / CIFAR10.filename
    run.cache.mkdir()
    path.write_bytes(whole[:999])
    assert f"{path} is damaged, or only half downloaded" in run.fails("--data cifar10")
    path.write_bytes(whole)
    run("p1 --methods Random --data cifar10")
    assert "18 train images" in run.printed and not server.requests


def test_a_download_with_the_wrong_checksum_is_not_kept(run, server):
    server.cifar10()
    server.serve(CIFAR10.filename, b"<html>Sign in to the wifi</html>")
    assert "cannot download" in run.fails("--data cifar10")
    assert not list(run.cache.glob("cifar*"))


def test_tiny_imagenet_takes_its_test_labels_from_the_annotations(server, tmp_path):
    root = tmp_path / "zipped/tiny-imagenet-200"
    paths = [f"train/{c}/images/{c}_{i}.JPEG" for c in ("n02", "n01") for i in range(3)]
    paths += [f"{split}/images/{split}_{i}.JPEG" for split in ("val", "test") for i in range(3)]
    write_folder(root, paths, size=64)
    (root / "wnids.txt").write_bytes(b"n02\nn01\n")
    table = "".join(f"val_{i}.JPEG\t{c}\t0\t0\t9\t9\n" for i, c in enumerate(["n02", "n01", "n02"]))
    (root / "val/val_annotations.txt").write_bytes(table.encode())
    with open(shutil.make_archive(tmp_path / "tiny", "zip", root.parent), "rb") as file:
        content = file.read()
    moved = {"url": server.serve("tiny-imagenet-200.zip", content), "md5": md5(content)}
    server.patch(downloads, "TINY_IMAGENET", replace(downloads.TINY_IMAGENET, **moved))
    sources = Sources(tmp_path / "cache")
    train, test = sources.labelled("tiny-imagenet", 0, 0)
    assert train.x.shape == (6, 64, 64, 3) and train.classes == ["n01", "n02"]
    found = {file[-6]: test.classes[y] for file, y in zip(test.files, test.y, strict=True)}
    assert found == {"0": "n02", "1": "n01", "2": "n02"}
    assert sources.unlabelled("tiny-imagenet", "pre-training", 0).x.equal(train.x)


def test_imagenet10_is_picked_out_of_the_users_folder(tmp_path):
    classes = (*downloads.IMAGENET_10, "n01440764")
    write_folder(tmp_path, [f"{split}/{c}/0.JPEG" for split in ("train", "val") for c in classes])
    train, test = Sources(tmp_path, imagenet=tmp_path).labelled("imagenet10", 8, 0)
    assert tuple(train.classes) == downloads.IMAGENET_10 and len(train) == len(test) == 10
    with pytest.raises(UserError, match="pass --imagenet"):
        Sources(tmp_path).labelled("imagenet10", 8, 0)


@pytest.mark.parametrize("mirror", ["sound", "missing", "wrong", "silent"])
def test_a_mirror_comes_first_and_one_sound_host_is_enough(server, tmp_path, mirror):
    home = downloads.Download(server.serve("file", b"images"), md5(b"images"), 1)
    server.serve("sound", b"images"), server.serve("wrong", b"<html>Sign in</html>")
    server.patch(downloads, "PATIENCE_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if mirror == "silent" else server.http.server_port
        server.patch(downloads, "MIRRORS", {home.md5: (f"http://127.0.0.1:{port}/{mirror}",)})
        assert downloads.fetch(home, tmp_path).read_bytes() == b"images"
    assert ("/file" in server.requests) == (mirror != "sound")
    assert socket.getdefaulttimeout() is None and not [*tmp_path.glob("*.part")]


def test_mirrors_belong_to_the_checksums_that_torchvision_has():
    for name in "cifar10", "cifar100", "tiny-imagenet":
        download = downloads.download_of(name, "train")
        assert {url.rpartition("/")[2] for url in downloads.MIRRORS[download.md5]} == {
            download.filename
        }
