"""The heads' training rules against a live C Darknet, with colliding boxes and an empty image."""

import pytest
from heads import HEADS, HeadCase
from limits import HEAD_TOLERANCE

from darknet_py.comparison.report import compute_relative_error


@pytest.mark.parametrize(("fork", "name"), [(fork, name) for fork in HEADS for name in HEADS[fork]])
def test_delta_and_cost_match_c(fork, name, request, tmp_path):
    library = request.getfixturevalue(fork)
    for seed in (1, 2):
        head = HeadCase(fork, name, tmp_path, seed)
        (delta, cost), (c_delta, c_cost) = head.compute_actual(), head.compute_reference(library)
        assert compute_relative_error(delta, c_delta) < HEAD_TOLERANCE
        assert cost == pytest.approx(c_cost, rel=HEAD_TOLERANCE)
