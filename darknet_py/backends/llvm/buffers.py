"""Assign a buffer view to each layer's output, so that most routes need no copy."""

from collections.abc import Sequence

from darknet_py.backends.fusion import FusedOp
from darknet_py.graph import Graph
from darknet_py.layers.base import INPUT_INDEX, Shape
from darknet_py.layers.route import Route

from .arena import Buffer, BufferView
from .layout import LINE_FLOATS, FeatureLayout, pad_channels


class BufferPlan:
    """Views by layer index. A single-input route is a slice of its input; other routes contain their inputs."""

    def __init__(self, graph: Graph, fused_ops: Sequence[FusedOp], lanes: int) -> None:
        self._graph, self._lanes = graph, lanes
        self._views: dict[int, BufferView] = {}
        self._routes = {
            fused_op.layer.index: (fused_op.layer, fused_op.inputs)
            for fused_op in fused_ops
            if isinstance(fused_op.layer, Route)
        }
        self.input_views: list[BufferView] = []  # the views that the input image is copied to
        for route, inputs in reversed(self._routes.values()):  # a route can be a slice of a later route
            if len(inputs) > 1 and route.groups == 1:
                self._alias_route_inputs(route, inputs)

    def __getitem__(self, index: int) -> BufferView:
        if index not in self._views:
            if self._is_slice(index):
                (self._views[index],) = self.get_route_slices(index)
            else:
                self._views[index] = self._allocate_view(
                    self._get_shape(index), self._lanes if self._overruns_slice(index) else 0
                )
            if index == INPUT_INDEX:
                self.input_views.append(self._views[index])
        return self._views[index]

    def get_route_slices(self, index: int) -> list[BufferView]:
        """Return the channel slice that a route reads from each input."""
        route, inputs = self._routes[index]
        return [
            self[input_index].slice_channels(route.group_id * n, n)
            for input_index, n in zip(inputs, self._get_slice_channels(index))
        ]

    def allocate_padded(self, index: int, padding: int) -> BufferView:
        """Return a new view for a padded copy of a layer's output."""
        channels, height, width = self._get_shape(index)
        return self._allocate_view(Shape(channels, height + 2 * padding, width + 2 * padding))

    def allocate_planar_input(self, padding: int) -> BufferView:
        """Return a new planar view for the input image, surrounded by `padding` zeros."""
        channels, height, width = self._graph.input
        shape = Shape(channels, height + 2 * padding, width + 2 * padding)
        layout = FeatureLayout(*shape, pitch=1, plane=shape.height * shape.width)
        self.input_views.append(BufferView(Buffer(shape.size, persistent=True), layout))
        return self.input_views[-1]

    def _alias_route_inputs(self, route: Route, inputs: Sequence[int]) -> None:
        """Alias the inputs to slices of the route's buffer, up to the first that does not fill whole vectors."""
        start = 0
        for index, channel_count in zip(inputs, self._get_slice_channels(route.index)):
            if pad_channels(channel_count, self._lanes) != channel_count:
                return
            if not (
                index in self._views or index == INPUT_INDEX or self._is_slice(index) or self._overruns_slice(index)
            ):
                self._views[index] = self[route.index].slice_channels(start, channel_count)
            start += channel_count

    def _allocate_view(self, shape: Shape, extra_channels: int = 0) -> BufferView:
        pitch = pad_channels(shape.channels + extra_channels, self._lanes)
        if pitch % 1024 == 0:  # all pixels would map to one cache set
            pitch += LINE_FLOATS
        return BufferView(Buffer(shape.height * shape.width * pitch), FeatureLayout(*shape, pitch))

    def _get_shape(self, index: int) -> Shape:
        return self._graph.input if index == INPUT_INDEX else self._graph.layers[index].shape

    def _get_slice_channels(self, index: int) -> list[int]:
        route, inputs = self._routes[index]
        return [self._get_shape(input_index).channels // route.groups for input_index in inputs]

    def _is_slice(self, index: int) -> bool:
        return index in self._routes and len(self._routes[index][1]) == 1

    def _overruns_slice(self, index: int) -> bool:
        """Return whether copying a route's slices in whole vectors writes past the end of a slice."""
        return index in self._routes and any(pad_channels(n, self._lanes) != n for n in self._get_slice_channels(index))
