"""`detect_tiled`: detect small objects in one large image."""

from darknet_py.inference.detections import Detections
from darknet_py.inference.options import (
    DEFAULT_HIER,
    DEFAULT_NMS,
    DEFAULT_THRESH,
    DEFAULT_TILE_OVERLAP,
    ClassFilter,
    DetectionOptions,
    Thresholds,
)
from darknet_py.inference.predictor import Predictor, stream_outputs
from darknet_py.ops.image_io import ImageLike
from darknet_py.types import Fitting, Size


def detect_tiled(
    model: Predictor,
    image: ImageLike,
    thresh: Thresholds = DEFAULT_THRESH,
    nms: float = DEFAULT_NMS,
    *,
    tile: int | Size | None = None,
    overlap: float = DEFAULT_TILE_OVERLAP,
    classes: ClassFilter = None,
    agnostic: bool = False,
    hier: float | None = DEFAULT_HIER,
    fitting: Fitting | None = None,
    pixel_nms: bool = False,
    batch: int | None = None,
) -> Detections:
    """Detect in overlapping tiles and, for objects larger than a tile, in the whole image; merge the results.

    A model that was trained on tiles runs on the tiles only.

    Args:
        model: A model or a loaded export.
        image: As for `Model.detect`.
        thresh: As for `Model.detect`.
        nms: As for `Model.detect`.
        tile: A tile's (width, height) in pixels of the image, or one number for both. The default is the
            tile that the model was trained on, or else its input size.
        overlap: The minimum fraction of a tile that its neighbor also covers, from 0 to 0.9.
        classes: As for `Model.detect`.
        agnostic: As for `Model.detect`.
        hier: As for `Model.detect`.
        fitting: As for `Model.detect`.
        pixel_nms: As for `Model.detect`.
        batch: The number of tiles in one forward pass. The default is `model.batch_size`.

    Returns:
        The objects by descending confidence, with boxes in pixels of `image`.

    Raises:
        DarknetError: As for `Model.detect`; or `tile` is under 32 pixels, or `overlap` is out of range.
    """
    options = DetectionOptions(thresh, nms, classes, agnostic, hier, fitting, pixel_nms, batch)
    tile = model.info.tile or model.info.input_size if tile is None else tile
    return next(stream_outputs(model.create_tiled_task(options, tile, overlap), [image]))
