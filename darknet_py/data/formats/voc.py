"""PASCAL VOC XML, as the VOC kit, LabelImg, CVAT, Roboflow and Label Studio write it."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers.expat import ErrorString

from darknet_py.data.accounting import ChangeReason, LoadReport
from darknet_py.data.annotations import AnnotatedBox, Annotation, compute_enclosing_box, parse_flag, parse_number
from darknet_py.data.class_names import find_class_order
from darknet_py.data.dataset import AnnotatedDataset, LoadOptions
from darknet_py.data.index import DatasetIndex
from darknet_py.data.selection import record_orphan_files, select_samples
from darknet_py.errors import DarknetError
from darknet_py.utils import limits

from . import createml
from .common import build_samples, read_files

DIFFICULT_BOX = ChangeReason("boxes", "are marked difficult and are not trained on", dropped=False)
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
# Chinese editors declare the subset and write the superset.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030"}


def detect(index: DatasetIndex) -> bool:
    """Return whether the directory has XML files."""
    return bool(index.files[".xml"])


def load(index: DatasetIndex, options: LoadOptions) -> AnnotatedDataset | None:
    """Load the directory's VOC files. Return None if none belongs to an image."""
    files, report = index.files[".xml"], LoadReport()
    parsed = read_files(lambda name: read_voc(index.root / name), files, "reading XML")
    annotations = {name: annotation for name, annotation in zip(files, parsed) if annotation}
    # <filename> goes stale when files are renamed, so the XML's own name comes first.
    pairs = index.pair_label_files(annotations, lambda name: annotations[name].file_name)
    if not pairs:
        return None
    report.seen["label files"] += len(pairs)
    record_orphan_files([index.root / name for name in annotations if name not in pairs], report)
    names = options.names or find_class_order(index, {box.name for name in pairs for box in annotations[name].boxes})
    paired = [(image, annotations[name]) for name, image in pairs.items()]
    samples = build_samples(index, paired, names, options.sizes, report)
    report.record(DIFFICULT_BOX, (sample.label_file for sample in samples.values() for _ in sample.ignored))
    samples, names = createml.add_samples(index, samples, names, options, report)
    return AnnotatedDataset(select_samples(index, samples, names, options.unlabelled, report), names, "voc", report)


def read_voc(path: Path) -> Annotation | None:
    """Read one image's boxes, or return None for other XML. Corners are taken as the edges of pixels."""
    root = _parse_xml(path)
    if root.tag != "annotation":
        return None
    boxes = []
    for object_index, element in enumerate(root.findall("object"), 1):
        try:
            boxes.append(_parse_object(element))
        except DarknetError as error:
            raise DarknetError(f"object {object_index}: {error.message}", path, hint=error.hint) from None
    try:
        width, height = (
            round(parse_number(root.findtext(f"size/{dimension}", "").strip() or 0, dimension))
            for dimension in ("width", "height")
        )
    except DarknetError as error:
        raise DarknetError(f"<size>: {error.message}", path, hint="correct it, or write 0") from None
    return Annotation(path, root.findtext("filename", "").strip(), (width, height), boxes)


def _parse_xml(path: Path) -> ElementTree.Element:
    """Parse `path`. ElementTree fetches no external entity, and expat bounds the growth of internal ones."""
    if os.path.getsize(path) > limits.MAX_LABEL_BYTES:
        raise DarknetError(f"is larger than the limit of {limits.MAX_LABEL_BYTES >> 20} MB for labels", path)
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    try:
        root = ElementTree.fromstring(_decode_xml(content).lstrip())
    except ElementTree.ParseError as error:
        line = error.position[0] + content[: len(content) - len(content.lstrip())].count(b"\n")
        hint = "save the complete file as UTF-8, with & written as &amp;"
        raise DarknetError(f"is not valid XML: {ErrorString(error.code)}", path, line, hint) from None
    except (ValueError, LookupError):
        raise DarknetError("cannot be decoded in the encoding that it declares", path, 1, "save it as UTF-8") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without a namespace
    return root


def _decode_xml(content: bytes) -> bytes | str:
    """Decode `content` in its declared encoding, since expat knows no multi-byte encoding but Unicode's."""
    encoding = match[1].decode().lower() if (match := _DECLARED_ENCODING.match(content)) else "utf"
    return content if encoding.startswith("utf") else content.decode(_SUPERSETS.get(encoding, encoding))


def _parse_object(element: ElementTree.Element) -> AnnotatedBox:
    name, box_element = " ".join(element.findtext("name", "").split()), element.find("bndbox")
    if not name:
        raise DarknetError("<name> is missing", hint="give every object its class")
    if box_element is None:
        raise DarknetError("<bndbox> is missing", hint="export axis-aligned boxes, not polygons or rotated boxes")
    x1, y1, x2, y2 = (parse_number(box_element.findtext(key), f"<{key}>") for key in ("xmin", "ymin", "xmax", "ymax"))
    degrees = parse_number(element.findtext("attributes/attribute[name='rotation']/value") or 0, "rotation")
    return AnnotatedBox(
        name, compute_enclosing_box(x1, y1, x2, y2, degrees), parse_flag(element.findtext("difficult"), "<difficult>")
    )
