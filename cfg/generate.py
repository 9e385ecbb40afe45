"""Write the .cfg files of this directory: `python cfg/generate.py`.

The networks are Joseph Redmon's. The layer order is fixed by the published weights.
"""

from pathlib import Path

ANCHORS = "10,13, 16,30, 33,23, 30,61, 62,45, 59,119, 116,90, 156,198, 373,326"
TINY_ANCHORS = "10,14, 23,27, 37,58, 81,82, 135,169, 344,319"


def build_section(name, **options):
    """Return a one-element list with the text of a section. A key's trailing underscore is removed."""
    return ["\n".join([f"[{name}]", *(f"{key.rstrip('_')}={value}" for key, value in options.items())])]


def build_conv(filters, size, stride=1):
    """Return a convolution with batch norm and leaky ReLU."""
    shape = {"filters": filters, "size": size, "stride": stride, "pad": 1}
    return build_section("convolutional", batch_normalize=1, **shape, activation="leaky")


def build_linear_conv(filters):
    """Return a 1x1 convolution without batch norm or activation."""
    return build_section("convolutional", filters=filters, size=1, stride=1, pad=1, activation="linear")


def build_maxpool(size=2, stride=2):
    """Return a [maxpool] section."""
    return build_section("maxpool", size=size, stride=stride)


def build_route(*layers):
    """Return a [route] section that concatenates `layers`."""
    return build_section("route", layers=",".join(map(str, layers)))


def build_bottleneck(filters):
    """Return a 1x1 convolution to half of `filters`, then a 3x3 convolution to `filters`."""
    return build_conv(filters // 2, 1) + build_conv(filters, 3)


def build_head(mask, anchors=ANCHORS):
    """Return the output convolution and the [yolo] section for 80 classes."""
    loss_options = {"jitter": 0.3, "ignore_thresh": 0.7, "truth_thresh": 1, "random": 1}
    return build_linear_conv(255) + build_section(
        "yolo", mask=mask, anchors=anchors, classes=80, num=len(anchors.split()), **loss_options
    )


def build_upsample_block(filters, layer):
    """Route from before the last head, double the resolution and concatenate `layer`."""
    return build_route(-4) + build_conv(filters, 1) + build_section("upsample", stride=2) + build_route(-1, layer)


def build_net(input_size, batch, subdivisions, **options):
    """Return the [net] section for square RGB inputs of `input_size` pixels."""
    shape = {"width": input_size, "height": input_size, "channels": 3}
    return build_section(
        "net",
        batch=batch,
        subdivisions=subdivisions,
        **shape,
        momentum=0.9,
        decay=0.0005,
        burn_in=1000,
        **options,
    )


def build_detector_net(input_size, subdivisions):
    """Return the [net] section with the detectors' training options."""
    schedule = {"max_batches": 500200, "policy": "steps", "steps": "400000,450000", "scales": "0.1,0.1"}
    return build_net(
        input_size, 64, subdivisions, learning_rate=0.001, **schedule, saturation=1.5, exposure=1.5, hue=0.1
    )


def build_classifier_net(subdivisions):
    """Return the [net] section with the classifiers' training options."""
    schedule = {"learning_rate": 0.1, "max_batches": 800000, "policy": "poly", "power": 4}
    geometry = {"min_crop": 128, "max_crop": 448, "angle": 7, "aspect": 0.75}
    return build_net(256, 128, subdivisions, **schedule, **geometry, saturation=0.75, exposure=0.75, hue=0.1)


def build_darknet53():
    """Return the sections of the Darknet-53 backbone."""
    layers = build_conv(32, 3)
    for filters, block_count in (64, 1), (128, 2), (256, 8), (512, 8), (1024, 4):
        residual = build_bottleneck(filters) + build_section("shortcut", from_=-3, activation="linear")
        layers += build_conv(filters, 3, 2) + residual * block_count
    return layers


def build_darknet19():
    """Return the sections of the Darknet-19 backbone."""
    layers = build_conv(32, 3)
    for filters, block_count in (64, 0), (128, 1), (256, 1), (512, 2), (1024, 2):
        layers += build_maxpool() + build_conv(filters, 3) + build_bottleneck(filters) * block_count
    return layers


def build_yolov3(spp=False):
    """Return the layer sections of YOLOv3, with spatial pyramid pooling if `spp`."""
    pyramid = (
        build_maxpool(5, 1)
        + build_route(-2)
        + build_maxpool(9, 1)
        + build_route(-4)
        + build_maxpool(13, 1)
        + build_route(-1, -3, -5, -6)
    )
    layers = (
        build_darknet53()
        + build_bottleneck(1024)
        + (build_conv(512, 1) + pyramid if spp else [])
        + build_bottleneck(1024) * 2
    )
    layers += build_head("6,7,8") + build_upsample_block(256, 61) + build_bottleneck(512) * 3
    return (
        layers + build_head("3,4,5") + build_upsample_block(128, 36) + build_bottleneck(256) * 3 + build_head("0,1,2")
    )


def build_yolov3_tiny():
    """Return the layer sections of YOLOv3-tiny."""
    layers = []
    for filters in 16, 32, 64, 128, 256, 512:
        layers += build_conv(filters, 3) + build_maxpool(2, 1 if filters == 512 else 2)
    layers += (
        build_conv(1024, 3)
        + build_bottleneck(512)
        + build_head("3,4,5", TINY_ANCHORS)
        + build_upsample_block(128, 8)
        + build_conv(256, 3)
    )
    return layers + build_head("1,2,3", TINY_ANCHORS)  # the official weights were trained with this mask


NETWORKS = {
    "yolov3": build_detector_net(608, 16) + build_yolov3(),
    "yolov3-spp": build_detector_net(608, 16) + build_yolov3(spp=True),
    "yolov3-tiny": build_detector_net(416, 4) + build_yolov3_tiny(),
    "darknet53": build_classifier_net(4)
    + build_darknet53()
    + build_section("avgpool")
    + build_linear_conv(1000)
    + build_section("softmax"),
    "darknet19": build_classifier_net(2)
    + build_darknet19()
    + build_linear_conv(1000)
    + build_section("avgpool")
    + build_section("softmax"),
}


def format_cfg(name):
    """Return the cfg text of the network `name`, with a comment that gives each layer's index."""
    net_section, *layers = NETWORKS[name]
    sections = [net_section, *(f"# {index}\n{layer}" for index, layer in enumerate(layers))]
    return f"# {name}, written by generate.py\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    for name in NETWORKS:
        Path(__file__).with_name(f"{name}.cfg").write_text(format_cfg(name))
