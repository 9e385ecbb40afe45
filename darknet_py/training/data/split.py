"""Read and validate one split of a .data file for training."""

from darknet_py.data.class_labels import read_class_ids
from darknet_py.data.datafile import DataFile
from darknet_py.data.labels import read_all_labels
from darknet_py.data.splits.records import find_replaced_images
from darknet_py.errors import DarknetError, map_collecting_errors, raise_combined_errors
from darknet_py.graph import Graph
from darknet_py.ops.image_io import read_image_size
from darknet_py.training.schedule import get_max_input_size
from darknet_py.utils.progress import create_progress_bar

from .image_store import ImageStore, get_cached_size
from .tile_store import TileStore
from .transform import TransformAdapter, UserTransform


def read_class_names(graph: Graph, data: DataFile) -> list[str] | None:
    """Return the network's class names, or None if the .data file names none."""
    label_classes = graph.heads[-1].label_class_count
    if (class_count := data.section.get_int("classes", label_classes)) not in (label_classes, graph.classes):
        message = f"has classes={class_count}, but {graph.path.name} has {graph.classes}"
        raise data.section.make_error(message, "classes", "`darknet-py init` writes a cfg that fits the data")
    return data.read_classifier_names(graph.classes) if graph.classifiers else data.read_names(graph.classes)


def load_split(
    graph: Graph,
    data: DataFile,
    split: str = "train",
    transform: UserTransform | None = None,
    augment: bool = True,
) -> ImageStore:
    """Read a split's targets and image sizes. Report all invalid label files, or else images, in one error."""
    paths = data.read_images(split)
    if graph.detectors:
        targets = read_all_labels(paths, graph.detectors[-1].label_class_count)
        if not any(map(len, targets)):
            raise DarknetError(f"has only images without boxes in its {split} list", data.path, hint="check the labels")
    else:
        targets = list(read_class_ids(data, paths, graph.classes)[:, None])
    sizes = map_collecting_errors(read_image_size, create_progress_bar(paths, "checking"))
    raise_combined_errors(list(find_replaced_images(data, paths)))
    class_count = graph.detectors[-1].label_class_count if graph.detectors else None
    adapter = None if transform is None else TransformAdapter(transform, class_count)
    if graph.info.tile:
        return TileStore(paths, targets, sizes, adapter, graph.info.tile, is_random=augment)
    if adapter or not augment:  # a transform may crop a small part of each image, so none is shrunk
        return ImageStore(paths, targets, sizes, adapter)
    input_length = max(*get_max_input_size(graph), graph.net.max_crop if graph.classifiers else 0)
    return ImageStore(paths, targets, [get_cached_size(size, input_length) for size in sizes])
