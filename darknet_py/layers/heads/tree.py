"""The word tree of YOLO9000: classes with parents, and one softmax for each group of siblings."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from darknet_py.cfg.sections import Section
from darknet_py.errors import DarknetError
from darknet_py.layers.constants import get_constant
from darknet_py.utils import limits
from darknet_py.utils.arrays import Array, concatenate, get_namespace
from darknet_py.utils.files import iterate_lines, read_text
from darknet_py.utils.messages import truncate_repr

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, repr=False)
class WordTree:
    """A class hierarchy. Its methods take (..., classes) tensors."""

    parents: tuple[int, ...]  # -1 for a root; a parent comes before its children

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """Each class's group. As in C, that is a run of lines with the same parent."""
        return tuple(accumulate((a != b for a, b in zip(self.parents, self.parents[1:])), initial=0))

    @cached_property
    def children(self) -> tuple[int, ...]:
        """The group of each class's children, or -1 for a leaf."""
        child_groups = dict(zip(self.parents, self.groups))
        return tuple(child_groups.get(node, -1) for node in range(len(self.parents)))

    @cached_property
    def depth(self) -> int:
        depths = {-1: 0}
        for node, parent in enumerate(self.parents):
            depths[node] = depths[parent] + 1
        return max(depths.values())

    def compute_softmax(self, logits: Array) -> Array:
        """Compute each class's probability, conditional on its parent."""
        weight = get_namespace(logits).exp(logits - self._reduce_groups(logits, "amax"))
        return weight / self._reduce_groups(weight, "sum")

    def _reduce_groups(self, values: Array, reduction: str) -> Array:
        """Replace each class's value by the "sum" of its group, or by the "amax", which has no gradient."""
        group = _get_index_tensor(self.groups, values)
        if isinstance(values, np.ndarray):
            starts = np.flatnonzero(np.diff(group, prepend=-1))
            return (np.add if reduction == "sum" else np.maximum).reduceat(values, starts, -1)[..., group]
        group, zeros = group.expand_as(values), values.new_zeros(*values.shape[:-1], self.groups[-1] + 1)
        if reduction == "sum":
            return zeros.scatter_add(-1, group, values).gather(-1, group)
        return (zeros - 1e30).scatter_reduce(-1, group, values.detach(), "amax").gather(-1, group)

    def compute_absolute_probabilities(self, conditional: Array) -> Array:
        """Multiply conditional probabilities along each class's path from the root."""
        ones = get_namespace(conditional).ones_like(conditional[..., :1])  # the product at the parent -1
        product = concatenate((conditional, ones), -1)
        ancestors = _get_index_tensor((*self.parents, -1), conditional) % (len(self.parents) + 1)
        for _ in range((self.depth - 1).bit_length()):  # each round doubles the length covered
            product, ancestors = product * product[..., ancestors], ancestors[ancestors]
        return product[..., :-1]

    def get_leaf_mask(self, like: Array) -> Array:
        return _get_index_tensor(self.children, like) < 0

    def compute_path_masks(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return two (n, classes) masks for (n,) class ids: the path to the root, and the groups on that path."""
        import torch

        parents, groups = _get_index_tensor((*self.parents, -1), labels), _get_index_tensor(self.groups, labels)
        path = torch.zeros(len(labels), len(parents), device=labels.device)
        for _ in range(self.depth):
            path.scatter_(1, labels[:, None] % len(parents), 1)  # the parent -1 marks a spare column
            labels = parents[labels]
        path = path[:, :-1]
        return path > 0, torch.zeros_like(path).index_add(1, groups, path)[:, groups] > 0

    def find_top_class(self, absolute: Array, hier: float) -> Array:
        """Follow the best child while the product exceeds `hier`, as pjreddie's hierarchy_top_prediction does."""
        xp = get_namespace(absolute)
        child_groups, groups = _get_index_tensor(self.children, absolute), _get_index_tensor(self.groups, absolute)
        roots = xp.where(groups == 0, absolute, 0)
        product, node = xp.amax(roots, -1), roots.argmax(-1)
        for _ in range(self.depth - 1):
            children = xp.where(groups == child_groups[node][..., None], absolute, 0)
            product = xp.where(product > hier, product * xp.amax(children, -1), 0)
            node = xp.where(product > hier, children.argmax(-1), node)
        return node


def read_tree(section: Section, classes: int) -> WordTree | None:
    """Read the file of the section's `tree` key, or return None if the key is absent."""
    if not (path := section.get_path("tree")):
        return None
    parents: list[int] = []
    for line_number, line in iterate_lines(read_text(path, limits.MAX_TEXT_BYTES)):
        match = re.fullmatch(r"\S+\s+(-1|[0-9]{1,9})", line)
        if not match or int(match[1]) >= len(parents):
            hint = "write a name, then -1 or the number of an earlier line, counted from 0"
            raise DarknetError(f"{truncate_repr(line)} is not a node of a tree", path, line_number, hint)
        parents.append(int(match[1]))
    if len(parents) != classes:
        raise section.make_error(f"has {classes} classes, but its tree has {len(parents)}", "tree")
    return WordTree(tuple(parents))


def read_map(path: Path, classes: int) -> tuple[int, ...]:
    """Read a .map file, which gives the network's class id for each class id of a dataset."""
    nodes = []
    for line_number, line in iterate_lines(read_text(path, limits.MAX_TEXT_BYTES)):
        if not re.fullmatch("[0-9]{1,9}", line) or int(line) >= classes:
            raise DarknetError(f"{truncate_repr(line)} is not a class from 0 to {classes - 1}", path, line_number)
        nodes.append(int(line))
    return tuple(nodes)


def _get_index_tensor(values: tuple[int, ...], like: Array) -> Array:
    return get_constant(values, like, get_namespace(like).int64)
