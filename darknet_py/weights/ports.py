"""How common PyTorch ports interpret a cfg, and the cfg edits that make Darknet compute the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from darknet_py.cfg.sections import Section
from darknet_py.errors import DarknetError
from darknet_py.utils.messages import suggest_closest_match

KeyEdits = dict[str, object]  # None removes a key


@dataclass(frozen=True)
class PortBehavior:
    """The ways in which one port deviates from Darknet."""

    name: str
    eps: float  # of batch normalization
    activations: tuple[str, ...]  # any other is treated as linear
    always_pads: bool = False  # by (size - 1) // 2, whatever `pad` says
    reads_route_groups: bool = False
    reads_new_coords: bool = False
    always_new_coords: bool = False  # with scale_x_y=2, whatever the cfg says
    skips_only_class: bool = False  # with one class, the score is the objectness alone


PORTS = {
    port.name: port
    for port in (
        PortBehavior(
            "eriklindernoren",
            1e-5,
            ("leaky", "mish", "swish", "logistic"),
            always_pads=True,
            reads_route_groups=True,
            reads_new_coords=True,
        ),
        PortBehavior("ultralytics", 1e-4, ("leaky", "mish", "swish")),
        PortBehavior("ultralytics-2019", 1e-5, ("leaky", "mish", "swish"), skips_only_class=True),
        PortBehavior("wongkinyiu", 1e-4, ("leaky", "mish", "swish", "logistic", "silu"), always_new_coords=True),
    )
}
_CONVERTIBLE_SECTIONS = ("convolutional", "maxpool", "upsample", "route", "route_lhalf", "shortcut", "dropout", "yolo")
_KEYS_IGNORED_BY_PORTS = ("dilation", "antialiasing", "binary", "xnor", "maxpool_depth", "scale", "alpha", "beta")


def get_port(name: str) -> PortBehavior:
    """Return the port called `name`."""
    if name not in PORTS:
        hint = suggest_closest_match(name, PORTS) or f"choose from {', '.join(PORTS)}"
        raise DarknetError(f"unknown port {name!r}", hint=hint)
    return PORTS[name]


def compute_cfg_edits(port: PortBehavior, sections: Sequence[Section]) -> dict[int, KeyEdits]:
    """Return the key edits by section index. The caller must also rename [route_lhalf] to [route]."""
    required_keys: dict[int, KeyEdits] = {0: {"letter_box": 1}}  # every port keeps an image's aspect
    for section_index, section in enumerate(sections[1:], 1):
        if section.name not in _CONVERTIBLE_SECTIONS:
            raise section.make_error(
                "cannot be converted", hint=f"the sections that can are {', '.join(_CONVERTIBLE_SECTIONS)}"
            )
        required_keys[section_index] = dict.fromkeys(_KEYS_IGNORED_BY_PORTS) | _get_required_keys(port, section)
        if section.name == "yolo" and port.always_new_coords:
            previous_section = sections[section_index - 1]
            if previous_section.name != "convolutional" or required_keys[section_index - 1]["activation"] != "linear":
                raise section.make_error("cannot be converted unless it follows a linear [convolutional]")
            required_keys[section_index - 1]["activation"] = "logistic"  # Darknet's new_coords applies none itself
    edits = {
        section_index: _filter_changed_keys(sections[section_index], keys)
        for section_index, keys in required_keys.items()
    }
    return {section_index: keys for section_index, keys in edits.items() if keys}


def list_differences(port: PortBehavior, sections: Sequence[Section]) -> list[str]:
    """Describe the port's behavior that no cfg can express."""
    return [
        f"layer {index} [maxpool]: {port.name} pads the right and bottom edges with 0 and Darknet does not, "
        "so objects there may score a little differently"
        for index, section in enumerate(sections[1:])
        if (section.name, section.get_value("size"), section.get_value("stride")) == ("maxpool", "2", "1")
    ]


def _get_required_keys(port: PortBehavior, section: Section) -> KeyEdits:
    if section.name == "convolutional":
        activation = section.get_value("activation")
        if activation not in port.activations:
            activation = "linear"
        keys: KeyEdits = {"activation": "swish" if activation == "silu" else activation}
        size = section.get_int("size", 1, 1)
        padding = size // 2 if section.get_bool("pad") else section.get_int("padding", 0)
        if port.always_pads and padding != (size - 1) // 2:
            keys |= {"pad": None, "padding": (size - 1) // 2}
        return keys
    if section.name == "route_lhalf":
        return {"groups": 2, "group_id": 0}
    if section.name == "route" and not port.reads_route_groups:
        return {"groups": None, "group_id": None}
    if section.name == "route" and "," in section.get_value("layers") and section.get_int("groups", 1) > 1:
        raise section.make_error(f"cannot be converted: {port.name} splits the joined layers, and Darknet each one")
    if section.name == "shortcut":
        weights_type = "per_feature" if "weights_type" in section.entries else None
        return {"activation": "linear", "weights_type": weights_type, "weights_normalization": None}
    if section.name == "yolo" and port.always_new_coords:
        return {"new_coords": 1, "scale_x_y": 2}
    if section.name == "yolo":
        new_coords = port.reads_new_coords and "new_coords" in section.entries  # to the port, "0" is true
        return {"new_coords": 1 if new_coords else None, "scale_x_y": None}
    return {}


def _filter_changed_keys(section: Section, keys: KeyEdits) -> KeyEdits:
    return {
        key: value for key, value in keys.items() if section.get_value(key) != ("" if value is None else str(value))
    }
