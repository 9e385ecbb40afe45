"""Darknet's darknet.py: `from darknet_py import darknet` replaces `import darknet`.

It has the names of pjreddie's, AlexeyAB's and hank-ai's wrappers, with their arguments and results, oddities
included. Paths may be text or bytes.
"""

# ruff: noqa: F401
import ctypes as ct
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_void_p, cast, pointer
from types import SimpleNamespace
from typing import Any

from darknet_py.backends import gpu_count
from darknet_py.compat.wrapper import detect as detecting
from darknet_py.compat.wrapper.boxes import (
    BOX,
    DETECTION,
    DETNUMPAIR,
    DetectionArray,
    bbox2points,
    class_colors,
    decode_detection,
    do_nms_obj,
    do_nms_sort,
    draw_boxes,
    non_max_suppression_fast,
    print_detections,
    remove_negatives,
    remove_negatives_faster,
)
from darknet_py.compat.wrapper.detect import classify, detect, detect_image, performDetect
from darknet_py.compat.wrapper.extras import (
    c_array,
    free_batch_detections,
    free_detections,
    free_image,
    free_network_ptr,
    free_ptrs,
    init_cpu,
    make_network_boxes,
    performBatchDetect,
    reset_rnn,
    sample,
    set_output_stream,
    set_verbose,
    show_version_info,
    version_short,
    version_string,
)
from darknet_py.compat.wrapper.images import (
    IMAGE,
    FloatPtr,
    array_to_image,
    copy_image_from_bytes,
    letterbox_image,
    load_image,
    make_image,
    rgbgr_image,
)
from darknet_py.compat.wrapper.networks import (
    METADATA,
    IntPtr,
    add_skipped_class,
    clear_skipped_classes,
    del_skipped_class,
    get_network_boxes,
    load_meta,
    load_net,
    load_net_custom,
    load_network,
    network_dimensions,
    network_height,
    network_predict,
    network_predict_batch,
    network_width,
    predict_image,
    predict_image_letterbox,
    set_gpu,
)

predict, network_predict_custom = network_predict, network_predict_batch
DETECTIONPtr, DETNUMPAIRPtr = DetectionArray, list
hasGPU = gpu_count() > 0
lib = SimpleNamespace(network_width=network_width, network_height=network_height)  # what scripts call on it


def __getattr__(name: str) -> Any:
    if name in detecting.cached_model:
        return detecting.cached_model[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
