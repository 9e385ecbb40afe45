"""Format detections as text: Darknet's console lines, JSON and label files, and CSV."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import numpy as np

from darknet_py.inference.detections import UNTRACKED, Detection, Detections
from darknet_py.ops.boxes import xyxy_to_cxcywh


def group_by_box(detections: Detections) -> list[list[Detection]]:
    """Group the detections that have the same box, each group by descending confidence."""
    groups: dict[tuple[float, ...], list[Detection]] = {}
    for detection in detections:
        groups.setdefault(detection.xyxy, []).append(detection)
    return list(groups.values())


def format_darknet_lines(detections: Detections, include_boxes: bool, join_classes: bool = False) -> list[str]:
    """Format `dog: 81%` lines from left to right. `include_boxes` is -ext_output; `join_classes` is `demo`'s form."""
    lines, id_prefixes = [], {}
    if detections.tracker_id is not None:
        id_prefixes = {
            detection.xyxy: f"#{tracker_id} "
            for detection, tracker_id in zip(detections, detections.tracker_id)
            if tracker_id != UNTRACKED
        }
    for best, *others in sorted(group_by_box(detections), key=lambda group: group[0].xyxy[0]):
        left, top, right, bottom = best.xyxy
        if join_classes:
            left, top = max(0, int(left)), max(0, int(top))
        box_text = f"\t(left_x: {left:4.0f}   top_y: {top:4.0f}   width: {right - best.xyxy[0]:4.0f}   "
        box_text += f"height: {bottom - best.xyxy[1]:4.0f})"
        ordered = best, *sorted(others, key=lambda detection: detection.class_id)
        texts = [
            f"{id_prefixes.get(detection.xyxy, '')}{detection.name}: {detection.confidence:.0%}"
            for detection in ordered
        ]
        if join_classes:
            texts = [" , ".join(texts) + " "]
        lines += [text + box_text if include_boxes else text for text in texts]
    return lines


def build_darknet_record(detections: Detections, frame_id: int, filename: str | None = None) -> dict[str, Any]:
    """Build one element of the array in `-out result.json`."""
    keys = ("center_x", "center_y", "width", "height")
    objects = [
        {
            "class_id": detection.class_id,
            "name": detection.name,
            "relative_coordinates": {key: round(value, 6) for key, value in zip(keys, box)},
            "confidence": round(detection.confidence, 6),
        }
        for detection, box in zip(detections, detections.xywh.tolist())
    ]
    return {"frame_id": frame_id} | ({} if filename is None else {"filename": filename}) | {"objects": objects}


def format_label_file(detections: Detections, decimals: int = 6) -> str:
    """Format a label file with each box's top class. Boxes are clipped to the image, as training requires."""
    top_detections = [detection for detection, *_ in group_by_box(detections)]
    xyxy = np.clip(np.reshape([detection.xyxy for detection in top_detections], (-1, 4)) / (detections.size * 2), 0, 1)
    boxes = xyxy_to_cxcywh(xyxy).round(decimals).tolist()
    return "".join(
        f"{detection.class_id} {' '.join(f'{value:.{decimals}f}' for value in box)}\n"
        for detection, box in zip(top_detections, boxes)
        if min(box[2:]) > 0
    )


def build_rounded_records(detections: Detections) -> list[dict[str, Any]]:
    """Return `Detections.records`, rounded to omit the digits that are float32 rounding error."""
    decimals_by_key = {"confidence": 6, "left": 2, "top": 2, "right": 2, "bottom": 2}
    return [
        record | {key: round(record[key], decimals) for key, decimals in decimals_by_key.items()}
        for record in detections.records()
    ]


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    r"""Format rows as CSV, prefixing `'` to text that a spreadsheet would evaluate as a formula.

    Bytes of a file name that are not UTF-8 are escaped, as in `\xe9`.
    """

    def escape_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = value.encode(errors="surrogateescape").decode(errors="backslashreplace")
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    # Quoting all strings also stops spreadsheets from splitting them at semicolons or tabs.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)
    return text.getvalue()


@contextmanager
def open_json_array(file: TextIO) -> Iterator[Callable[[Any], None]]:
    """Yield a function that writes and flushes one element per line. The array is closed however the block exits."""
    separator = "["

    def append_element(element: Any) -> None:
        nonlocal separator
        text = f"{separator}{json.dumps(element, allow_nan=False)}\n"
        separator = ","
        file.write(text)
        file.flush()

    try:
        yield append_element
    finally:
        file.write("[]\n" if separator == "[" else "]\n")
