"""Stock networks with fewer filters, which keep every layer and are quick to run."""

import os

from darknet_py import read_cfg


def write_narrow_cfg(cfg, directory):
    """Return the cfg with an eighth of the filters wherever no head depends on them, unless FULL_WIDTH is set.

    At full width the stock networks have 1.7 billion weights in all, and take two minutes.
    """
    if os.environ.get("FULL_WIDTH"):
        return cfg
    graph, lines = read_cfg(cfg), cfg.read_text().split("\n")
    class_layers = [graph.find_class_layer(head) for head in graph.heads]
    for layer, section in zip(graph.layers, graph.sections[1:]):
        for key, (text, line) in section.entries.items():
            if key in ("tree", "map"):
                lines[line - 1] = f"{key}={section.get_path(key).resolve()}"
            elif key in ("filters", "output", "groups") and layer not in class_layers and int(text) % 8 == 0:
                lines[line - 1] = f"{key}={int(text) // 8}"
    (directory / cfg.name).write_text("\n".join(lines))
    return directory / cfg.name
