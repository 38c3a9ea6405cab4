import base64
import io
import os
import struct
import sys
import zlib
from contextlib import suppress

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from dalle2_data import Augmentation, open_source, read_picture
from dalle2_data.files.images import decode
from dalle2_data.problems import BadSample
from diffusion_core import InputError

from .numbered import write_files

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_AS_GREEN = SRGB.replace(b"rXYZ", b"_XYZ").replace(b"gXYZ", b"rXYZ").replace(b"_XYZ", b"gXYZ")
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8))
RED = Image.new("RGB", (64, 32), "red")
RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def saved(image, kind="PNG", **options):
    content = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(content, **options)
    else:
        image.save(content, kind, **options)
    return content.getvalue()


def pixels(content, **options):
    return np.asarray(decode(content, **options)).astype(int)


def svg(body, size='width="20" height="10"', prologue=""):
    spaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:x="http://www.w3.org/1999/xlink"'
    return f"{prologue}<svg {spaces} {size}>{body}</svg>".encode()


def profile(kind, space, connection, tags):
    start, table = 132 + 12 * len(tags), b""
    for name, data in tags.items():
        table, start = table + struct.pack(">4sII", name, start, len(data)), start + len(data)
    head = struct.pack(
        ">I4xI4s4s4s12x4s28x3I", start, 0x02100000, kind, space, connection, b"acsp", 63190, 65536, 54061
    )
    return head.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + b"".join(tags.values())


def deep_png(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def deep_tiff(values, compressed=False):
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 110}
    tags |= {277: 3, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


def test_a_heic_is_upright_and_leaves_pillow_as_it_was():
    image, formats = Image.new("RGB", (64, 32), "red"), set(Image.OPEN)
    image.paste("blue", (32, 0, 64, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    shown = decode(saved(image, "HEIF", exif=exif.tobytes()))
    assert shown.info["full_size"] == (64, 32)
    assert np.asarray(shown)[[8, 56], 16].argmax(1).tolist() == [0, 2]
    assert ("HEIF" in Image.OPEN) == ("HEIF" in formats)


def test_a_heic_names_the_extra_that_it_needs(monkeypatch):
    content = saved(RED, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BadSample, match=r"dalle2-data\[heic\]"):
        decode(content)


@pytest.mark.parametrize(
    "size", ['width="20" height="10"', 'viewBox="0 0 2 1"', 'width="9e5mm" height="4.5e5mm"']
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_svg_is_drawn_on_white_at_a_bounded_size(size, encoding):
    content = svg('<rect width="50%" height="100%" fill="red"/>', size).decode().encode(encoding)
    drawn = pixels(content)
    assert drawn.shape == (512, 1024, 3)
    assert drawn[256, [200, 800]].tolist() == [[255, 0, 0], [255, 255, 255]]
    assert decode(content, needed_side=32).info["full_size"] == (512, 1024)


@pytest.mark.parametrize(
    "body",
    [
        '<image href="{}" width="20" height="10"/>',
        '<image x:href="{}" width="20" height="10"/>',
        '<filter id="f"><feImage href="{}"/></filter><rect width="20" height="10" filter="url(#f)"/>',
    ],
)
def test_an_svg_draws_its_own_images_and_no_other_file(tmp_path, body):
    own = "data:image/png;base64," + base64.b64encode(saved(RED)).decode()
    assert pixels(svg(body.format(own)), needed_side=8)[64, 128].tolist() == [255, 0, 0]
    path = write_files(tmp_path, {"private.png": saved(RED)}) / "private.png"
    nested = "data:image/svg+xml;base64," + base64.b64encode(svg(body.format(path))).decode()
    for link in path, path.as_uri(), nested:
        drawn = decode(svg(body.format(link)), needed_side=8)
        assert np.asarray(drawn).min() == 255 and "links to other files" in drawn.info["notes"][0]


def test_an_svg_cannot_crash_or_hold_up_the_reader(monkeypatch):
    with suppress(BadSample):  # Whether it overflows resvg's stack depends on the machine.
        assert pixels(svg("<g>" * 900 + "</g>" * 900), needed_side=8).min() == 255
    monkeypatch.setattr("dalle2_data.files.svg.MAX_SECONDS", 0)
    with pytest.raises(BadSample, match="to draw"):
        decode(svg(""))


def test_an_svg_reads_no_entity_from_a_file(tmp_path):
    path = write_files(tmp_path, {"part": '<rect width="20" height="10"/>'}) / "part"
    with pytest.raises(BadSample, match="unreadable"):
        decode(svg("&part;", prologue=f'<!DOCTYPE svg [<!ENTITY part SYSTEM "{path}">]>'))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_profile_is_applied(kind):
    assert np.abs(pixels(saved(RED, kind, icc_profile=RED_AS_GREEN)) - [0, 255, 0]).max() < 25


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_a_profile_is_applied_once_and_keeps_transparency(mode):
    image = RED.convert("RGBA")
    image.putpixel((0, 0), (0, 0, 0, 0))
    content = saved(image.convert(mode), icc_profile=RED_AS_GREEN)
    for file in content, Image.open(io.BytesIO(content)), decode(content, 4), saved(decode(content, 4)):
        assert pixels(file)[0, :2].tolist() == [[255, 255, 255], [0, 255, 0]]


def test_a_linear_grey_profile_gives_srgb_levels():
    linear = profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})
    expected = 255 * (1.055 * (128 / 255) ** (1 / 2.4) - 0.055)
    assert np.abs(pixels(saved(Image.new("L", (4, 4), 128), icc_profile=linear)) - expected).max() < 2


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_cmyk_profile_is_applied(kind):
    """In this printer, only black ink darkens."""
    curve, matrix = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    grid = bytes([255, 128, 128, 0, 128, 128] * 8)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + curve * 4 + grid + curve * 3
    printer = profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})
    for ink, level in ((255, 0, 0, 0), 255), ((0, 0, 0, 255), 0):
        assert (
            np.abs(pixels(saved(Image.new("CMYK", (8, 8), ink), kind, icc_profile=printer)) - level).max() < 6
        )


@pytest.mark.parametrize(
    ("icc", "notes"), [(SRGB, 0), (SRGB[:200], 1), (b"junk", 1)], ids=["sRGB", "cut", "junk"]
)
def test_an_srgb_or_damaged_profile_changes_no_pixel(icc, notes):
    image = decode(saved(NOISE, icc_profile=icc))
    assert image.tobytes() == NOISE.tobytes() and len(image.info["notes"]) == notes


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_deep_pictures_reach_white(bits):
    grey = (RAMP**1.1 * (2**bits - 1)).round().astype(np.uint16)
    colour = np.stack([grey, grey, grey], 2)
    files = [saved(Image.fromarray(grey), kind) for kind in ("PNG", "TIFF")]
    for content in *files, deep_png(colour), deep_tiff(colour), deep_tiff(colour, compressed=True):
        assert np.abs(pixels(content) - 255 * RAMP[..., None] ** 1.1).max() <= 1
        assert len(decode(content).info["notes"]) == (bits < 16)


def test_a_dark_picture_that_was_widened_to_16_bits_stays_dark():
    dark = (RAMP * 12).astype(np.uint16)
    for content in saved(Image.fromarray(dark * 257)), deep_png(np.stack([dark * 257] * 3, 2)):
        assert (pixels(content) == dark[..., None]).all()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_pixels(options):
    content = saved(NOISE, "JPEG", **options)
    assert (pixels(content[:-2]) == pixels(content)).all() and (pixels(content[:-1]) == pixels(content)).all()
    for end in range(len(content) - 5, 700, -29):
        for cut in content[:end], content[:end].ljust(len(content) + 4096, b"\0"):
            with pytest.raises(BadSample):
                decode(cut, needed_side=2)
    with pytest.raises(BadSample, match="cut short"):
        decode(content[:-200])


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_progressive_jpeg_needs_all_its_scans(mode):
    content = saved(RED.convert(mode), "JPEG", progressive=True)
    assert (pixels(content[:-2]) == pixels(content)).all()
    with pytest.raises(BadSample, match="cut short"):
        decode(content[: content.rindex(b"\xff\xda")])


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_a_cut_download_is_never_used(kind):
    content = saved(NOISE, kind)
    with pytest.raises(BadSample):
        decode(content[: len(content) * 2 // 3])


def test_a_png_may_hold_long_text():
    text = PngInfo()
    text.add_itxt("workflow", "word " * 300_000, zip=True)
    assert decode(saved(NOISE, pnginfo=text)).tobytes() == NOISE.tobytes()


def test_the_first_rules_give_the_first_pixels_and_skip_the_same_files(tmp_path):
    files = {
        "a.png": saved(RED, icc_profile=RED_AS_GREEN),
        "b.tif": saved(Image.fromarray(np.full((4, 4), 4095, np.uint16))),
        "c.jpg": saved(RED, "JPEG")[:-2],
        "d.jpg": saved(RED, "HEIF"),
    }
    write_files(tmp_path, files | {"e.svg": svg(""), "f.heic": saved(RED, "HEIF")})
    (old,), (new,) = (
        open_source(tmp_path, rules=rules, max_bad_share=1).scan(8, image_size=1) for rules in (1, 2)
    )
    assert (old.images.flatten(1) * 255).round().tolist() == [[255, 0, 0], [16, 16, 16]]
    assert len(new) == 6


def test_a_fifo_is_refused_unopened(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(InputError, match="is a pipe"):
        read_picture(tmp_path / "a.png")
    with pytest.raises(BadSample, match="is a pipe"):
        decode(str(tmp_path / "a.png"), rules=1)


@pytest.mark.parametrize(("size", "rows", "columns"), [(16, (4, 12), (0, 16)), ((8, 32), (0, 8), (8, 24))])
def test_padding_keeps_the_whole_picture_in_every_reader(tmp_path, size, rows, columns):
    source = open_source(write_files(tmp_path, {"a.png": saved(RED)}), fit="pad")
    read = read_picture(tmp_path / "a.png", size, fit="pad")
    expected = torch.ones_like(read)
    expected[1:, slice(*rows), slice(*columns)] = 0
    assert torch.equal(read, expected)
    for batches in source.scan(1, image_size=size), source.stream(1, image_size=size):
        assert torch.equal(next(iter(batches)).images[0], expected)
    assert torch.equal(read_picture(tmp_path / "a.png", size, 4, fit="pad")[3], 1 - expected[1])


def test_random_crops_are_taken_from_the_padded_picture(tmp_path):
    source = open_source(write_files(tmp_path, {"a.png": saved(RED)}), fit="pad")
    images = next(
        iter(source.stream(16, image_size=18, augmentation=Augmentation(crop_scale=(0.5625, 0.5625))))
    ).images
    assert (1 - images[:, 1]).mean((1, 2)).tolist() == pytest.approx([2 / 3] * 16)
    assert len(images.unique(dim=0)) > 1


def test_a_sliver_is_padded_and_an_unknown_fit_is_refused(tmp_path):
    path = write_files(tmp_path, {"a.png": saved(Image.new("L", (900, 1)))}) / "a.png"
    assert (read_picture(path, 8, 1, fit="pad") == 0).sum() == 8
    with pytest.raises(InputError, match="crop"):
        read_picture(path, 8, fit="squash")


@pytest.mark.parametrize(("white", "brightest"), [(1, 1.1), (255, 270), (4095, 4095), (65535, 65535)])
def test_floats_are_not_nearly_black(tmp_path, white, brightest):
    values = np.array([[0, white / 2, brightest, np.nan]], np.float32)
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert read_picture(tmp_path / "a.tif")[0, 0].tolist() == pytest.approx([0, 0.5, 1, 0], abs=0.01)
