"""Allocate a plan's buffers in one memory block, reusing the space of buffers whose lifetimes have ended."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .layout import LINE_FLOATS, FeatureLayout, ceil_div
from .program import allocate_aligned


@dataclass(eq=False)
class Buffer:
    """The size and lifetime of one float32 allocation in an `Arena`."""

    float_count: int
    persistent: bool = False  # its contents must be preserved between calls
    per_image: bool = True  # if False, all images of a batch share the allocation


@dataclass(frozen=True)
class BufferView:
    """A feature map or a flat array, `offset` floats into a buffer."""

    buffer: Buffer
    layout: FeatureLayout
    offset: int = 0

    @classmethod
    def create_flat(cls, float_count: int, persistent: bool = False) -> BufferView:
        return cls(Buffer(float_count, persistent, per_image=False), FeatureLayout(float_count, 1, 1, float_count))

    def slice_channels(self, start: int, count: int) -> BufferView:
        return BufferView(self.buffer, replace(self.layout, channels=count), self.offset + start * self.layout.plane)


class Arena:
    """Memory and offsets for the buffers that `steps` use, in execution order.

    A buffer holds one image, unless `image_counts` has an entry for it.
    """

    def __init__(self, steps: Sequence[Iterable[BufferView]], image_counts: Mapping[Buffer, int]) -> None:
        self._image_counts = image_counts
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        for step_index, views in enumerate(steps):
            for buffer in (view.buffer for view in views):
                first_use = lifetimes.get(buffer, (step_index,))[0]
                lifetimes[buffer] = (0, len(steps)) if buffer.persistent else (first_use, step_index)
        self.spans: dict[Buffer, tuple[int, int]] = {}
        total_size = 0
        for buffer in sorted(lifetimes, key=lambda buffer: (buffer.persistent, -self._get_size(buffer))):
            size = (
                ceil_div(self._get_size(buffer), LINE_FLOATS) + 1
            ) * LINE_FLOATS  # a kernel may read one vector past the end
            first_use, last_use = lifetimes[buffer]
            start = total_size
            if not buffer.persistent:
                start = 0
                live_spans = (
                    s for b, s in self.spans.items() if lifetimes[b][0] <= last_use and first_use <= lifetimes[b][1]
                )
                for span_start, span_stop in sorted(live_spans):
                    if start + size <= span_start:
                        break
                    start = max(start, span_stop)
            self.spans[buffer] = start, start + size
            total_size = max(total_size, start + size)
        self.memory = allocate_aligned(total_size)

    def _get_size(self, buffer: Buffer) -> int:
        return buffer.float_count * self._image_counts.get(buffer, 1)

    def get_array(self, view: BufferView, image_index: int = 0) -> np.ndarray:
        """Return the floats from this image's view to the buffer's end. A one-image buffer ignores the index."""
        buffer, start = view.buffer, self.spans[view.buffer][0]
        image_offset = image_index * buffer.float_count if buffer in self._image_counts else 0
        return self.memory[start + image_offset + view.offset : start + self._get_size(buffer)]

    def get_feature_map(self, view: BufferView) -> np.ndarray:
        """Return an (H, W, C) view of the first image."""
        return self.get_batch(view)[0].transpose(1, 2, 0)

    def get_batch(self, view: BufferView, image_index: int | None = None) -> np.ndarray:
        """Return an (N, C, H, W) view of one image, or of all images if `image_index` is None."""
        layout, array = view.layout, self.get_array(view, image_index or 0)
        image_count = self._image_counts.get(view.buffer, 1) if image_index is None else 1
        strides = view.buffer.float_count, layout.plane, layout.width * layout.pitch, layout.pitch
        shape = image_count, layout.channels, layout.height, layout.width
        return np.lib.stride_tricks.as_strided(array, shape, [array.itemsize * stride for stride in strides])
