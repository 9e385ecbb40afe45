"""Reading and writing images. Pillow parses headers, and libjpeg-turbo or OpenCV decodes the pixels."""

import io
import os
import re
from importlib import import_module
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from darknet_py.errors import DarknetError
from darknet_py.types import PathLike, Size
from darknet_py.utils import limits
from darknet_py.utils.files import write_atomically
from darknet_py.utils.opencv import cv2

ImageLike = PathLike | np.ndarray | bytes | bytearray | memoryview | BinaryIO | Image.Image
MAX_DECODE_THREADS = 8  # for jobs in which each thread holds one decoded image

# Each group is named after a Pillow plugin. `Image.open` would apply Pillow's global limit, which is below ours.
_SIGNATURES = re.compile(
    rb"(?P<Jpeg>\xff\xd8\xff)|(?P<Png>\x89PNG)|(?P<Bmp>BM)|(?P<Ppm>P[1-6]\s)|(?P<Gif>GIF8)|(?P<Tiff>II[*+]|MM\0[*+])"
    rb"|(?P<WebP>RIFF....WEBP)|(?P<Avif>....ftyp(?:avi[fs]|m[is]f1))|(?P<Jpeg2K>\xffO\xffQ|....jP  )",
    re.DOTALL,
)
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # cv2.flip's code for each EXIF orientation, after any transposing
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
# The libjpeg warnings that mean lost pixels. Intact files may have padding: any amount at the end, a little elsewhere.
_JPEG_DATA_LOSS = re.compile(
    r"[Pp]remature end|bad (Huffman|arithmetic) code|instead of RST|Inconsistent progression"
    r"|\d\d extraneous bytes before marker 0x(d[0-7a]|c4)"
)
_MIN_LEVEL_SPAN = 16  # of 256; a 16-bit image that spans less is almost blank at 8 bits


class ImageHeader(NamedTuple):
    """The metadata that can be read without decoding an image."""

    format: str | None  # Pillow's name for it
    size: Size  # upright
    orientation: int  # EXIF's; 1 if the pixels are stored upright


def read_image(image: ImageLike) -> np.ndarray:
    """Decode an image to (H, W, 3) BGR uint8, with its EXIF orientation applied.

    `image` is a path, a file's bytes, an open binary file, a PIL image, or a gray, BGR or BGRA array.
    """
    if isinstance(image, np.ndarray):
        return _convert_array(image)
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file:
            return _decode_file(file, image)
    if isinstance(image, bytes | bytearray | memoryview):
        return _decode_file(io.BytesIO(image), "the image data")
    if isinstance(image, Image.Image):
        return _decode_with_pillow(image, getattr(image, "filename", "") or "the PIL image")
    if hasattr(image, "read") and not isinstance(image, io.TextIOBase):
        return _decode_file(image, "the image file")
    hint = "pass a path, bytes, a binary file, a PIL image, or a BGR uint8 array of (height, width, 3)"
    raise DarknetError(f"an image cannot be a {type(image).__name__}", hint=hint)


def read_grayscale(path: PathLike) -> np.ndarray:
    """Decode an image to (H, W) uint8. For a JPEG only the luma channel is decoded, which is faster."""
    with open(path, "rb") as file:
        image = _decode_file(file, path, luma_only=True)
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def read_image_header(path: PathLike) -> ImageHeader:
    """Read an image's format, size and orientation without decoding it."""
    with open(path, "rb") as file:
        return _get_header(_open_with_pillow(file, path))


def read_image_size(path: PathLike) -> Size:
    """Read the oriented width and height from the file's header."""
    return read_image_header(path).size


def write_image(path: PathLike, image: np.ndarray) -> None:
    """Save a BGR image atomically, in the format that the suffix names."""
    content = encode_image(path, image)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def encode_image(path: PathLike, image: np.ndarray) -> bytes:
    """Encode a BGR image in the format that the suffix of `path` names."""
    suffix = os.path.splitext(path)[1]
    if not cv2.haveImageWriter(f"image{suffix}"):
        raise DarknetError("does not end in an image suffix", path, hint="use .jpg or .png")
    success, data = cv2.imencode(suffix, image)
    if not success:
        raise DarknetError(f"cannot hold an image of {image.shape[1]} x {image.shape[0]}", path)
    return data.tobytes()


def _decode_file(file: BinaryIO, name: PathLike, luma_only: bool = False) -> np.ndarray:
    if hasattr(file, "seekable") and file.seekable():  # as Pillow does, for a file that was just written or read
        file.seek(0)
    prefix = file.read(16)
    if not isinstance(prefix, bytes):
        raise DarknetError("does not give bytes", name, hint="pass what its read() gives, awaited if need be")
    _get_plugin_name(prefix, name)  # so that a large file of another type is not read
    data = prefix + file.read()
    pillow_image = _open_with_pillow(stream := io.BytesIO(data), name)
    header = _get_header(pillow_image)
    # OpenCV ignores an AVIF's rotation, and rotates a TIFF whatever its flags say.
    if header.format in ("GIF", "AVIF") or (header.format == "TIFF" and header.orientation != 1):
        return _decode_with_pillow(pillow_image, name)
    if header.format == "JPEG":
        image = _decode_jpeg(data, stream.tell(), len(pillow_image.getbands()), name, luma_only)
    else:
        image = _decode_with_opencv(data, cv2.IMREAD_COLOR, name)
        sample = cv2.resize(image, (32, 32), interpolation=cv2.INTER_NEAREST)
        levels = np.sort(sample, None)[sample.size // 100 : -(sample.size // 100)]  # np.percentile imports numpy.ma
        if np.ptp(levels) <= _MIN_LEVEL_SPAN:  # only then can 16 bits have been lost
            _check_value_range(_decode_with_opencv(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH, name), name)
    return _apply_orientation(image, header.orientation)


def _decode_with_opencv(data: bytes, flags: int, name: PathLike) -> np.ndarray:
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:  # such as a width past its own limit
        raise DarknetError("cannot be decoded", name, hint=f"OpenCV says: {error.err}") from None
    if image is None:
        raise _make_decode_error(name)
    return image


def _decode_jpeg(data: bytes, scan_offset: int, channel_count: int, name: PathLike, luma_only: bool) -> np.ndarray:
    """Decode with simplejpeg, which gives OpenCV's pixels but reports missing data where OpenCV fills in gray."""
    lacks_end_marker = data.rfind(_JPEG_END) < scan_offset
    if lacks_end_marker:
        if data.endswith(bytes(4)):  # an interrupted download may be padded with zeros
            data = data.rstrip(b"\0")
        # A progressive file that ends between two scans decodes without a warning, but is blurred.
        scans = data[data.rfind(_JPEG_SCAN, 0, scan_offset) :].split(_JPEG_SCAN)[1:]
        if sum(map(_count_final_coefficients, scans)) < 64 * channel_count:
            raise _make_decode_error(name)
        data = data.removesuffix(b"\xff") + _JPEG_END
    try:
        from simplejpeg import decode_jpeg  # may be missing where `make gpu-check` runs from a clone

        return decode_jpeg(data, "GRAY")[..., 0] if luma_only else decode_jpeg(data, "BGR")
    except (ValueError, ImportError) as error:
        if lacks_end_marker or _JPEG_DATA_LOSS.search(str(error)):
            raise _make_decode_error(name) from None
    return _decode_with_opencv(data, cv2.IMREAD_GRAYSCALE if luma_only else cv2.IMREAD_COLOR, name)


def _count_final_coefficients(scan: bytes) -> int:
    """Count the coefficients, of 64 for each channel, whose last bit this scan holds (ITU T.81, B.2.3)."""
    if len(scan) < 3 or len(scan) < 6 + 2 * (channel_count := scan[2]):
        return 0
    first, last, bits = scan[3 + 2 * channel_count : 6 + 2 * channel_count]
    return 0 if bits & 15 else channel_count * (last - first + 1)


def _decode_with_pillow(image: Image.Image, name: PathLike) -> np.ndarray:
    _check_size(image.size, name)
    try:
        image.load()  # also applies a TIFF's orientation
    except MemoryError:
        raise
    except Exception:  # each of Pillow's decoders raises its own types
        raise _make_decode_error(name) from None
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        array = _convert_array(np.asarray(image).astype(np.uint16), name)  # Pillow would clip these to 255
    elif image.mode in ("I", "F") or not image.width * image.height:
        message = f"has mode {image.mode} and size {image.size}"
        raise DarknetError(message, name, hint="an image needs pixels of 8 or 16 bits")
    else:
        # By way of RGBA, a palette with transparency converts without a warning.
        array = cv2.cvtColor(np.asarray(image if image.mode == "RGB" else image.convert("RGBA")), cv2.COLOR_RGB2BGR)
    return _apply_orientation(array, _get_orientation(image))


def _convert_array(image: np.ndarray, name: PathLike = "the image array") -> np.ndarray:
    channel_count = image.shape[2] if image.ndim == 3 else 1
    has_valid_shape = image.ndim in (2, 3) and channel_count in (1, 3, 4) and image.size
    if image.dtype not in (np.uint8, np.uint16) or not has_valid_shape:
        hint = "pass a path, or a uint8 array of (height, width, 3) in BGR order, as cv2.imread gives"
        raise DarknetError(f"an image cannot be a {image.dtype} array of shape {image.shape}", hint=hint)
    image = image[..., :3] if channel_count > 1 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    _check_value_range(image, name)
    return (image >> 8).astype(np.uint8) if image.dtype == np.uint16 else image


def _check_value_range(image: np.ndarray, name: PathLike) -> None:
    """Raise if a 16-bit image has its detail in the low byte. Only the user knows the right scaling."""
    if image.dtype != np.uint16:
        return
    low, high = np.percentile(image, (0.1, 99.9), method="nearest").tolist()  # ignores hot and dead pixels
    if high - low >= _MIN_LEVEL_SPAN << 8:
        return
    values = np.unique(image[(image >= low) & (image <= high)])
    if len(values) > (level_count := len(np.unique(values >> 8))):
        message = f"has 16-bit values from {low:,} to {high:,}, which give only {level_count} of 256 levels at 8 bits"
        raise DarknetError(message, name, hint="scale the images to 8 bits, the same way for training and detection")


def _apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        image = cv2.transpose(image)
    return cv2.flip(image, _FLIP_CODES[orientation]) if orientation in _FLIP_CODES else image


def _get_header(image: Image.Image) -> ImageHeader:
    if isinstance(image, TiffImageFile):  # Pillow reports a TIFF's size with its orientation applied
        orientation = image.tag_v2.get(ExifTags.Base.Orientation, 1)
        return ImageHeader("TIFF", image.size, orientation if orientation in range(1, 9) else 1)
    (width, height), orientation = image.size, _get_orientation(image)
    return ImageHeader(image.format, (height, width) if orientation > 4 else (width, height), orientation)


def _get_orientation(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers show an image with damaged tags as it is stored
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _open_with_pillow(file: BinaryIO, name: PathLike) -> Image.Image:
    plugin = _get_plugin_name(file.read(16), name)
    image_class = getattr(import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    file.seek(0)
    try:
        image = image_class(file)
    except Exception:  # each of Pillow's parsers raises its own types
        raise _make_decode_error(name) from None
    _check_size(image.size, name)
    return image


def _get_plugin_name(prefix: bytes, name: PathLike) -> str:
    if not (match := _SIGNATURES.match(prefix)):
        raise DarknetError("is not an image", name, hint="use JPEG, PNG, BMP, TIFF or WebP")
    return str(match.lastgroup)


def _check_size(size: Size, name: PathLike) -> None:
    if size[0] * size[1] > limits.MAX_IMAGE_PIXELS:
        raise DarknetError(f"is {size[0]} x {size[1]}, past the limit of {limits.MAX_IMAGE_PIXELS:,} pixels", name)


def _make_decode_error(name: PathLike) -> DarknetError:
    return DarknetError("cannot be decoded", name, hint="the file is damaged or cut short")
