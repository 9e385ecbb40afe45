"""Optional stages of an export: image resizing before the network, and NMS after it.

They implement `ops.resize` and `inference.postprocess` with ONNX operators, in ONNX's text syntax.
"""

import onnx

from darknet_py.layers.base import Shape
from darknet_py.ops.resize import LETTERBOX_FILL

# `inner` is the (height, width) to which the image is resized, in the integer arithmetic of ResizePlan.
_RESIZED_SIZE_NODES = {
    "stretch": "inner = Identity(target)",
    "letterbox": """
        swapped_target = Gather(target, swap)
        swapped_source = Gather(source, swap)
        product = Mul(source, swapped_target)
        scaled = Div(product, swapped_source)
        inside = Min(scaled, target)
        inner = Max(inside, one)""",
    "crop": """
        width = Gather(target, one)
        short = ReduceMin(source)
        product = Mul(source, width)
        inner = Div(product, short)""",
}
_CHANNEL_NODES = {
    3: """
        reverse = Constant<value_ints = [2, 1, 0]>()
        channels = Gather<axis = 1>(planes, reverse)""",
    1: """
        luma = Constant<value = float[1, 3, 1, 1] {0.114, 0.587, 0.299}>()
        gray = Conv(planes, luma)
        channels = Round(gray)""",
}


def add_preprocessing(model: onnx.ModelProto, shape: Shape, fitting: str) -> None:
    """Replace the input `images` with one (H, W, 3) uint8 image, `bgr`."""
    preprocess_graph = onnx.parser.parse_graph(f"""
    front (uint8[height, width, 3] bgr) => () {{
        target = Constant<value = int64[2] {{ {shape.height}, {shape.width} }}>()
        swap = Constant<value = int64[2] {{ 1, 0 }}>()
        first = Constant<value = int64[1] {{ 0 }}>()
        one = Constant<value = int64[1] {{ 1 }}>()
        two = Constant<value = int64[1] {{ 2 }}>()
        leading = Constant<value = int64[2] {{ 1, {shape.channels} }}>()
        unpadded = Constant<value = int64[2] {{ 0, 0 }}>()
        white = Constant<value_float = 255.0>()
        margin = Constant<value_float = {LETTERBOX_FILL}>()

        image_shape = Shape(bgr)
        source = Slice(image_shape, first, two)
        {_RESIZED_SIZE_NODES[fitting]}
        bytes = Transpose<perm = [2, 0, 1]>(bgr)
        batch = Unsqueeze(bytes, first)
        planes = Cast<to = 1>(batch)
        {_CHANNEL_NODES[shape.channels]}
        sizes = Concat<axis = 0>(leading, inner)
        resized = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(
            channels, , , sizes
        )
        fractions = Div(resized, white)
        padding = Sub(target, inner)
        before = Div(padding, two)
        after = Sub(padding, before)
        pads = Concat<axis = 0>(unpadded, before, unpadded, after)
        images = Pad<mode = "{"edge" if fitting == "crop" else "constant"}">(fractions, pads, margin)
    }}""")
    _add_name_prefix(preprocess_graph, "fit_", keep={"bgr", "images", "source", "inner"})
    nodes = [*preprocess_graph.node, *model.graph.node]
    del model.graph.node[:], model.graph.input[:]
    model.graph.node.extend(nodes)
    model.graph.input.extend(preprocess_graph.input)


def add_nms(model: onnx.ModelProto, shape: Shape, thresh: float, nms: float, preprocessed: bool) -> None:
    """Replace the outputs `boxes` and `scores` with the detections, by descending confidence."""
    if preprocessed:  # `source` and `inner` are the preprocessing's
        sizes = """
        image_size = Cast<to = 1>(source)
        inside = Cast<to = 1>(inner)
        ratio = Div(target, inside)"""
    else:
        sizes = """
        image_size = Identity(target)
        ratio = Div(target, target)"""
    nms_graph = onnx.parser.parse_graph(f"""
    back () => (float[n, 4] xyxy, float[n] confidence, int64[n] class_id, int64[n] image) {{
        target = Constant<value_floats = [{shape.height}.0, {shape.width}.0]>()
        thresh = Constant<value_floats = [{thresh:.9f}]>()
        nms = Constant<value_floats = [{nms or 1:.9f}]>()
        max_count = Constant<value_ints = [1000000]>()
        half = Constant<value_float = 0.5>()
        zero = Constant<value = int64 {{0}}>()
        one = Constant<value = int64 {{1}}>()
        index_columns = Constant<value_ints = [0, 2]>()
        xy_axes = Constant<value_ints = [1, 0, 1, 0]>()
        center_columns = Constant<value_ints = [0, 1, 0, 1]>()
        size_columns = Constant<value_ints = [2, 3, 2, 3]>()
        directions = Constant<value_floats = [-0.5, -0.5, 0.5, 0.5]>()

        by_class = Transpose<perm = [0, 2, 1]>(scores)
        chosen = NonMaxSuppression<center_point_box = 1>(boxes, by_class, max_count, nms, thresh)
        unsorted = GatherND(by_class, chosen)
        count = Shape(unsorted)
        confidence, order = TopK(unsorted, count)
        ranked = Gather(chosen, order)
        image = Gather<axis = 1>(ranked, zero)
        class_id = Gather<axis = 1>(ranked, one)
        box_indices = Gather<axis = 1>(ranked, index_columns)
        selected_boxes = GatherND(boxes, box_indices)

        {sizes}
        scale = Gather(ratio, xy_axes)
        pixels = Gather(image_size, xy_axes)
        centers = Gather<axis = 1>(selected_boxes, center_columns)
        sizes = Gather<axis = 1>(selected_boxes, size_columns)
        offsets = Mul(sizes, directions)
        corners = Add(centers, offsets)
        centered = Sub(corners, half)
        scaled = Mul(centered, scale)
        relative = Add(scaled, half)
        xyxy = Mul(relative, pixels)
    }}""")
    _add_name_prefix(
        nms_graph, "nms_", keep={"boxes", "scores", "source", "inner", *(output.name for output in nms_graph.output)}
    )
    del model.graph.output[:]
    model.graph.node.extend(nms_graph.node)
    model.graph.output.extend(nms_graph.output)


def _add_name_prefix(graph: onnx.GraphProto, prefix: str, keep: set[str]) -> None:
    """Prefix the value names that are not in `keep`, so that they cannot collide with the network's."""
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [name if not name or name in keep else prefix + name for name in names]
