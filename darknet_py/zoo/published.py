"""The published models and backbones: their URLs, sizes and checksums."""

from dataclasses import dataclass

COCO_NAMES = "coco.names"
_REDMON = "https://data.pjreddie.com/files/"
_HANK = "https://github.com/hank-ai/darknet/releases/download/v2.0/"
_ULTRALYTICS = "https://github.com/ultralytics/yolov3/releases/download/v8/"
_FORK_V3 = "https://github.com/AlexeyAB/darknet/releases/download/darknet_yolo_v3_optimal/"
_FORK_V4 = "https://github.com/AlexeyAB/darknet/releases/download/darknet_yolo_v4_pre/"
_FORK_V7 = "https://github.com/AlexeyAB/darknet/releases/download/yolov4/"
_FORK = "https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/"


@dataclass(frozen=True)
class RemoteFile:
    """A file to download. Where no checksum has been published, only its size can be checked."""

    name: str
    mirrors: tuple[str, ...]
    sizes: tuple[int, ...]  # two, where the header may have 16 or 20 bytes
    sha256: str | None = None


@dataclass(frozen=True)
class PublishedModel:
    """A published model's files. A `str` names a bundled file."""

    cfg: RemoteFile | str
    weights: RemoteFile
    names: RemoteFile | str = COCO_NAMES
    masks: tuple[tuple[int, ...], ...] = ()  # those it was trained with, if its usual cfg has others


def _make_remote_cfg(model: str, size: int, sha256: str) -> RemoteFile:
    return RemoteFile(f"{model}.cfg", (_FORK + "cfg/",), (size,), sha256)


_IMAGENET = RemoteFile(
    "imagenet.shortnames.list",
    (_FORK + "cfg/",),
    (246_356,),
    "6ba751a14e6470ccaf740476ab79df657925d29d9f29311629eed20f7efb0ed5",
)
MODELS = {
    "yolov3": PublishedModel(
        "yolov3.cfg",
        RemoteFile(
            "yolov3.weights",
            (_REDMON, _HANK, _FORK_V3, _ULTRALYTICS),
            (248_007_048,),
            "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297",
        ),
    ),
    "yolov3-tiny": PublishedModel(
        "yolov3-tiny.cfg",
        RemoteFile(
            "yolov3-tiny.weights",
            (_REDMON, _HANK, _ULTRALYTICS),
            (35_434_956,),
            "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c",
        ),
        masks=((3, 4, 5), (1, 2, 3)),
    ),
    "yolov3-spp": PublishedModel(
        "yolov3-spp.cfg",
        RemoteFile(
            "yolov3-spp.weights",
            (_REDMON, _ULTRALYTICS),
            (252_209_544,),
            "87a1e8c85c763316f34e428f2295e1db9ed4abcec59dd9544f8052f50de327b4",
        ),
    ),
    "yolov3-openimages": PublishedModel(
        _make_remote_cfg(
            "yolov3-openimages", 8_346, "ec8bb5ccff5ad0ca9972bfbb0b6cc289844ce0fa24a079cb52dc5c24f683cb1e"
        ),
        RemoteFile(
            "yolov3-openimages.weights",
            (_REDMON,),
            (259_229_388,),
            "be129d792d8c7cc19b17bcb9d40ced71cdf079bfd246cbd1cfca40568ac74ee1",
        ),
        RemoteFile(
            "openimages.names",
            (_FORK + "data/",),
            (5_476,),
            "44cdd34ebe5b46440b6ec5d0978f292def7b57c7cea049f3d4fe79ed88d40664",
        ),
    ),
    "yolov2": PublishedModel(
        _make_remote_cfg("yolov2", 2_726, "57d85d77262c840b56ad5418faae4950d9c7727e0192fb70618eeaac26a19817"),
        RemoteFile(
            "yolov2.weights",
            (_REDMON, _HANK),
            (203_934_260,),
            "d9945162ed6f54ce1a901e3ec537bdba4d572ecae7873087bd730e5a7942df3f",
        ),
    ),
    "yolov2-tiny": PublishedModel(
        _make_remote_cfg("yolov2-tiny", 1_488, "58e8f4390c8080a90a40f3b7ec5868ee9ae32519f3c08f57d104e494de04b34d"),
        RemoteFile(
            "yolov2-tiny.weights",
            (_REDMON,),
            (44_948_600,),
            "16f4e870f1aed83f0089cb69bfda6b53cb7b2a4a01721be56eaf5c899dfac45f",
        ),
    ),
    "yolov4": PublishedModel(
        _make_remote_cfg("yolov4", 12_231, "a6d0f8e5c62cc8378384f75a8159b95fa2964d4162e33351b00ac82e0fc46a34"),
        RemoteFile(
            "yolov4.weights",
            (_FORK_V3, _HANK),
            (257_717_640,),
            "e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",
        ),
    ),
    "yolov4-tiny": PublishedModel(
        _make_remote_cfg("yolov4-tiny", 3_231, "f858e3724962eedf3ac44e3b6cb3f0c3d9ed067c306bb831f539c578b924c90e"),
        RemoteFile(
            "yolov4-tiny.weights",
            (_FORK_V4, _HANK),
            (24_251_276,),
            "cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
        ),
    ),
    "yolov7-tiny": PublishedModel(
        _make_remote_cfg("yolov7-tiny", 7_562, "9fbd49151721a52d23112717c0d66552363c899befb8920a7c6857f4d9d8ba46"),
        RemoteFile(
            "yolov7-tiny.weights",
            (_FORK_V7, _HANK),
            (24_967_560,),
            "06be302b1564f2e2c3e1db1f5ec02477ac05d0ae82405a8c1b2b8e4111101b66",
        ),
    ),
    "darknet53": PublishedModel(
        "darknet53.cfg", RemoteFile("darknet53.weights", (_REDMON,), (166_582_576, 166_582_580)), _IMAGENET
    ),
    "darknet19": PublishedModel(
        "darknet19.cfg", RemoteFile("darknet19.weights", (_REDMON,), (83_427_120, 83_427_124)), _IMAGENET
    ),
}
BACKBONES = {
    backbone.name: backbone
    for backbone in (
        RemoteFile("darknet53.conv.74", (_REDMON, _FORK_V3), (162_482_580,)),
        RemoteFile(
            "yolov4.conv.137",
            (_FORK_V3,),
            (170_038_676,),
            "11c5286cfbffabc9a3059927401ab3480e9483ceafd3265779a0dc26c769bed0",
        ),
        RemoteFile("yolov4-tiny.conv.29", (_FORK_V4,), (19_789_716,)),
    )
}
