"""Decoding of image files, and resizing to the network input."""

import io
import os
import struct
import sys
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from darknet_py.errors import DarknetError
from darknet_py.inference.preprocess import preprocess_image
from darknet_py.layers.base import Shape
from darknet_py.ops.image_io import read_grayscale, read_image, read_image_size, write_image
from darknet_py.ops.resize import ResizePlan, resize_image
from darknet_py.utils import limits

IMAGE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
ROUNDING_TOLERANCE = 1e-5  # of float32 positions and sums, on values up to 1
BEST_JPEG_OPTIONS, JPEG_TOLERANCE = {"subsampling": 0, "qtables": [[1] * 64] * 2}, 4


def build_png_header(width, height):
    def build_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + build_chunk(b"IHDR", header) + build_chunk(b"IDAT", b"")


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif", ".ppm"])
def test_a_written_image_reads_back_under_any_name(tmp_path, suffix):
    write_image(path := tmp_path / f"größe 犬{suffix}", IMAGE)
    assert np.array_equal(read_image(path), IMAGE) and read_image_size(path) == (40, 24)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    smooth = cv2.resize(IMAGE[:2, :2], (40, 24))
    Image.fromarray(smooth).save(path := tmp_path / f"photo{suffix}", exif=exif, lossless=True, **BEST_JPEG_OPTIONS)
    tagged = Image.fromarray(smooth)
    tagged.info["exif"] = exif.tobytes()
    upright = np.asarray(ImageOps.exif_transpose(tagged))[..., ::-1]
    assert read_image_size(path) == upright.shape[1::-1] == ((24, 40) if orientation > 4 else (40, 24))
    with open(path, "rb") as file:
        for image in path, Image.open(file):
            np.testing.assert_allclose(read_image(image), upright.astype(int), atol=JPEG_TOLERANCE)


def test_bytes_files_and_pil_images_give_what_the_path_gives(tmp_path):
    write_image(path := tmp_path / "a.png", IMAGE)
    data, written = path.read_bytes(), io.BytesIO()
    written.write(data)
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, data)
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe, Image.open(path) as opened:
        for image in data, bytearray(data), memoryview(data), written, pipe, opened, opened.convert("RGBA"):
            assert np.array_equal(read_image(image), IMAGE)
    for invalid in b"", b"<html>", data[:-200], io.StringIO("a.png"), Image.new("F", (4, 4)):
        with pytest.raises(DarknetError):
            read_image(invalid)


@pytest.mark.parametrize("suffix", [".png", ".gif"])
def test_palette_and_16_bit_pil_images_keep_their_gray_levels(tmp_path, suffix):
    gray = IMAGE[..., 0]
    stored = Image.fromarray(gray * np.uint16(257)) if suffix == ".png" else Image.fromarray(gray).convert("P")
    stored.save(path := tmp_path / f"a{suffix}")
    with Image.open(path) as opened:
        for image in path, opened:
            assert np.array_equal(read_image(image), np.dstack([gray] * 3))


@pytest.mark.parametrize("flags", [[], [cv2.IMWRITE_JPEG_PROGRESSIVE, 1], [cv2.IMWRITE_JPEG_RST_INTERVAL, 1]])
def test_a_jpeg_may_lack_its_end_marker_but_no_image_data(flags):
    data = cv2.imencode(".jpg", IMAGE, flags)[1].tobytes()
    expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    thumbnail = b"\xff\xfe\x00\x04\xff\xd9"  # an end marker among the headers
    data = data[:2] + thumbnail + data[2:]
    for variant in data[:-2], data[:-1], data + b"a camera's trailer":
        assert np.array_equal(read_image(variant), expected)
    markers = [offset for offset in range(len(data) - 2) if data[offset] == 0xFF and data[offset + 1]]
    for length in *range(0, len(data) - 8, 23), *markers:
        for truncated in data[:length], data[:length].ljust(len(data), b"\0"):
            with pytest.raises(DarknetError):
                read_image(truncated)


def test_damaged_exif_data_is_ignored(tmp_path):
    Image.fromarray(IMAGE).save(path := tmp_path / "photo.jpg", exif=b"Exif\0\0nonsense")
    assert read_image(path).shape == (24, 40, 3)


def test_gray_alpha_and_16_bit_images_convert_to_8_bit_bgr(tmp_path):
    gray = IMAGE[..., 0]
    alpha = np.dstack((IMAGE, np.full_like(gray, 255)))
    for stored, expected in (gray, np.dstack([gray] * 3)), (alpha, IMAGE), (IMAGE * np.uint16(257), IMAGE):
        write_image(tmp_path / "picture.png", stored)
        assert np.array_equal(read_image(tmp_path / "picture.png"), expected)
        assert np.array_equal(read_image(stored), expected)


@pytest.mark.parametrize("array", [IMAGE / 255, IMAGE[:0], IMAGE.transpose(2, 0, 1), IMAGE[None], None])
def test_an_array_that_is_no_image_is_explained(array):
    with pytest.raises(DarknetError, match=r"uint8 array of \(height, width, 3\)"):
        read_image(array)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6, 0.95])
def test_a_truncated_file_is_an_error(tmp_path, suffix, fraction):
    data = cv2.imencode(suffix, np.tile(IMAGE, (4, 4, 1)))[1].tobytes()
    (path := tmp_path / f"cut{suffix}").write_bytes(data[: int(len(data) * fraction)])
    with pytest.raises(DarknetError, match=f"cut{suffix}: (is not an image|cannot be decoded)"):
        read_image(path)


@pytest.mark.filterwarnings("error")
def test_size_is_read_from_the_header_up_to_the_pixel_limit(tmp_path):
    (path := tmp_path / "large.png").write_bytes(build_png_header(16_384, limits.MAX_IMAGE_PIXELS // 16_384))
    assert read_image_size(path) == (16_384, 16_384)
    path.write_bytes(build_png_header(16_385, 16_384))
    with pytest.raises(DarknetError, match="past the limit"):
        read_image(path)


def test_resizing_aligns_the_corners():
    y, x = np.mgrid[:5, :9]
    ramp = ((8 * y + x) / 40).astype(np.float32)[..., None]  # bilinear interpolation is exact on a plane
    for width, height in (4, 3), (17, 11), (1, 1):
        expected = (8 * np.linspace(0, 4, height)[:, None] + np.linspace(0, 8, width)) / 40
        np.testing.assert_allclose(resize_image(ramp, (width, height))[..., 0], expected, atol=ROUNDING_TOLERANCE)


def test_letterbox_centers_rgb_on_gray_and_reports_its_scale():
    resized, plan = preprocess_image(IMAGE, Shape(3, 41, 40), "letterbox")
    np.testing.assert_allclose(resized[8:32], IMAGE[..., ::-1] / 255, atol=ROUNDING_TOLERANCE)
    assert (resized[:8] == 0.5).all() and (resized[32:] == 0.5).all()
    assert plan.scale == (1, 41 / 24)
    assert ResizePlan((5000, 1), (32, 32), "letterbox").resized_size == (32, 1)


def test_classifiers_crop_after_resizing_or_before():
    rgb, shape = IMAGE[..., ::-1] / np.float32(255), Shape(3, 12, 12)
    np.testing.assert_allclose(
        preprocess_image(IMAGE, shape, "crop")[0], resize_image(rgb, (20, 12))[:, 4:16], atol=ROUNDING_TOLERANCE
    )
    np.testing.assert_allclose(
        preprocess_image(IMAGE, shape, "square")[0], resize_image(rgb[:, 8:32], (12, 12)), atol=ROUNDING_TOLERANCE
    )


def test_color_input_of_a_grayscale_network_is_converted_to_luma():
    resized, _ = preprocess_image(IMAGE, Shape(1, 24, 40), "stretch")
    np.testing.assert_allclose(resized[..., 0] * 255, IMAGE @ [0.114, 0.587, 0.299], atol=0.51)  # rounded to uint8


def test_a_large_image_is_not_converted_to_float_at_full_size():
    photo = np.zeros((6000, 8000, 3), np.uint8)
    tracemalloc.start()
    preprocess_image(photo, Shape(3, 96, 96), "letterbox")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < photo.nbytes / 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif"])
def test_grayscale_decoding_matches_the_oriented_color_image(demo_image, tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = 6
    with Image.open(demo_image) as image:
        image.save(path, exif=exif)
    assert cv2.absdiff(read_grayscale(path), cv2.cvtColor(read_image(path), cv2.COLOR_BGR2GRAY)).mean() < 0.5


@pytest.mark.parametrize("flags", [[], [cv2.IMWRITE_JPEG_PROGRESSIVE, 1], [cv2.IMWRITE_JPEG_RST_INTERVAL, 4]])
@pytest.mark.parametrize("read", [read_image, read_grayscale])
def test_a_jpeg_without_its_middle_is_an_error(demo_image, tmp_path, flags, read):
    data = cv2.imencode(".jpg", cv2.imread(str(demo_image)), flags)[1].tobytes()
    third = len(data) // 3
    for damaged in data[:third] + data[-third:], data[:third] + data[-2:]:
        (path := tmp_path / "damaged.jpg").write_bytes(damaged)
        with pytest.raises(DarknetError, match=r"damaged\.jpg: cannot be decoded"):
            read(path)


@pytest.mark.parametrize("has_simplejpeg", [True, False])
def test_a_jpeg_gives_the_pixels_of_opencv_even_with_extraneous_bytes(demo_image, monkeypatch, has_simplejpeg):
    if not has_simplejpeg:
        monkeypatch.setitem(sys.modules, "simplejpeg", None)
    data, expected = demo_image.read_bytes(), cv2.imread(str(demo_image))
    for variant in data, data[:-2] + bytes(20) + data[-2:], data[:20] + b"ab" + data[20:]:
        assert np.array_equal(read_image(variant), expected)
    assert np.array_equal(read_grayscale(demo_image), cv2.imread(str(demo_image), cv2.IMREAD_GRAYSCALE))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm", ".jp2"])
@pytest.mark.parametrize(("low", "high"), [(7400, 7900), (0, 1023), (0, 3500)], ids=["thermal", "10-bit", "12-bit"])
def test_a_16_bit_image_of_a_narrow_range_is_an_error(tmp_path, suffix, low, high):
    image = np.random.default_rng(0).integers(low, high, (64, 64), np.uint16)
    image[0, 0] = 65535  # a hot pixel
    write_image(path := tmp_path / f"thermal{suffix}", image)
    for source in path, image, Image.fromarray(image), np.dstack([image] * 3 + [np.full_like(image, 65535)]):
        with pytest.raises(DarknetError, match=r"16-bit values from .* of 256 levels"):
            read_image(source)


@pytest.mark.parametrize("levels", [IMAGE // 64, IMAGE * 0 + 7], ids=["dark", "constant"])
def test_a_narrow_16_bit_image_that_loses_nothing_is_read(tmp_path, levels):
    write_image(tmp_path / "dark.png", levels * np.uint16(257))
    assert np.array_equal(read_image(tmp_path / "dark.png"), levels)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["AVIF", "GIF", "WEBP", "TIFF", "JPEG2000", "PNG", "BMP", "PPM", "JPEG"])
def test_a_damaged_file_of_any_format_raises_only_darknet_error(image_format):
    Image.fromarray(IMAGE).save(file := io.BytesIO(), image_format)
    data, error_count = file.getvalue(), 0
    assert read_image(data).shape == IMAGE.shape
    for offset in range(16, len(data), len(data) // 30):
        for damaged in data[:offset], data[:offset].ljust(len(data), b"\0"):
            try:
                read_image(damaged)
            except DarknetError:
                error_count += 1
    assert error_count


def test_detect_continues_after_a_damaged_image(cli, demo_image, tmp_path):
    (tmp_path / "in").mkdir()
    with Image.open(demo_image) as image:
        image.resize((64, 48)).save(avif_path := tmp_path / "in/a.avif")
        image.save(tmp_path / "in/b.png")
    data = avif_path.read_bytes()
    avif_path.write_bytes(data[: data.index(b"mdat") + 8].ljust(len(data), b"\0"))
    _, output, errors = cli("detect", "demo", "in", "--no-draw")
    assert "a.avif: cannot be decoded" in errors and "b.png" in output
