"""One file: the picture that a viewer would show, and the limits on its size."""

import io
import struct
import zipfile
import zlib

import numpy as np
import pytest
from helpers import load
from PIL import Image

from ssl_harness.data import images
from ssl_harness.data.images import memory_limit
from ssl_harness.data.listing import read_picture
from ssl_harness.errors import UserError
from ssl_harness.inputs import as_pixels

GRAY = np.kron([[40, 120], [200, 240]], np.ones((16, 16))).astype(np.uint8)
COLOUR = np.stack([GRAY, GRAY.T, GRAY[::-1]], axis=2)


def through(image, format, size=32, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return read_picture("it", lambda: io.BytesIO(file.getvalue()), size).astype(float)


@pytest.mark.parametrize(
    "format, mode",
    [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("GIF", "P"), ("BMP", "RGB"), ("WEBP", "RGB")]
    + [("JPEG", "RGB"), ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "RGB")],
)
def test_colour_formats(format, mode):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    assert np.abs(through(image, format, **options.get(format, {})) - COLOUR).max() <= 2


@pytest.mark.parametrize(
    "format, values",
    [("PNG", GRAY), ("PNG", GRAY * np.uint16(257)), ("TIFF", GRAY * np.uint16(257))]
    + [("TIFF", GRAY / np.float32(255))],
)
def test_gray_at_any_depth(format, values):
    assert (through(Image.fromarray(values), format) == GRAY[..., None]).all()


def tiff(bits, values, tags):
    """A gray TIFF written by hand, since Pillow writes none of 12 bits."""
    packed = np.unpackbits(values.astype(">u2").view(np.uint8).reshape(-1, 2), axis=1)[:, -bits:]
    data = values.astype("<u2").tobytes() if bits == 16 else np.packbits(packed).tobytes()
    tags = {256: 32, 257: 32, 258: bits, 259: 1, 262: 1, 273: 8, 278: 32, 279: len(data)} | tags
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    table = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + table


@pytest.mark.parametrize(
    "bits, black, white, tags",
    [(12, 0, 4095, {}), (16, 0, 4095, {281: 4095}), (16, 0, 1023, {281: 1023})]
    + [(16, 65535, 0, {262: 0}), (16, 0, 65535, {281: 1})],
)
def test_a_tiffs_own_tags_say_what_is_white(bits, black, white, tags):
    content = tiff(bits, (black + GRAY / 255 * (white - black)).round(), tags)
    assert (read_picture("it", lambda: io.BytesIO(content), 32) == GRAY[..., None]).all()


def test_what_is_transparent_shows_white():
    assert (through(Image.new("RGBA", (32, 32), (9, 9, 9, 0)), "PNG") == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to view
    upright = through(Image.fromarray(np.rot90(COLOUR)), format, exif=exif)
    assert np.abs(upright - COLOUR).mean() < 6


def test_a_large_oblong_photo_gives_its_central_square():
    wide = np.pad(COLOUR, ((0, 0), (8, 8), (0, 0))).repeat(40, 0).repeat(40, 1)
    assert np.abs(through(Image.fromarray(wide), "JPEG") - COLOUR).mean() < 4


def png_claiming(side):
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "PNG")
    png = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(UserError, match="huge.png .* limit of 250000000 pixels"):
        read_picture("huge.png", lambda: io.BytesIO(png_claiming(60_000)), 32)


def test_the_memory_limit_respects_a_jobs_own(tmp_path, monkeypatch):
    for variables in {"MEM_PER_NODE": 600}, {"MEM_PER_CPU": 200, "CPUS_ON_NODE": 3}:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"SLURM_{name}", str(value))
            assert memory_limit() == 300 * 2**20
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 32, 32, 3)}
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as npz, npz.open("x_train.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "600")
    for source in "shapes", tmp_path / "huge.npz":
        with pytest.raises(UserError, match="the limit is 0.3 GB"):
            load(source, 512)


def test_a_deep_gray_png_has_white_behind_its_transparency(tmp_path):
    values = np.tile([0, 100], (8, 4))
    for name, kind, scale in ("deep", "u2", 257), ("plain", "u1", 1):
        Image.fromarray((scale * values).astype(kind)).save(tmp_path / name, "PNG", transparency=0)
    deep, plain = (as_pixels(Image.open(tmp_path / name)) for name in ("deep", "plain"))
    assert deep.equal(plain) and deep.unique().tolist() == [100, 255]


def test_images_that_p2_could_not_hold_are_refused_before_it_trains(run, monkeypatch):
    monkeypatch.setattr(images, "memory_limit", lambda: 25_000)  # they take 11,520 bytes
    assert "four times over" in run.fails("p1 p2") and not run.out.exists()
