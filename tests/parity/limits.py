"""The tests' own limits on relative L2 errors. They are tighter than `compare`'s, and independent of them."""

LAYER_TOLERANCE = 2e-5  # float32 rounding, through up to 150 layers
HEAD_TOLERANCE = 1e-5  # a head's delta and cost are a few operations on equal inputs
GRADIENT_TOLERANCE = 2e-4  # sums that nearly cancel, with the signs of leaky units shared as `compare` shares them
UPDATE_TOLERANCE = 1e-4  # of the change in the weights after eight updates; each weight is rounded eight times
RESIZE_TOLERANCE = 1e-4  # absolute: a position near 1000 is rounded by 6e-5 of a pixel
SCORE_TOLERANCE, PIXEL_TOLERANCE = 1e-4, 0.05
RELATIVE_BOX_TOLERANCE = (
    1e-4  # of a coordinate: random weights give sizes such as exp(10), with ten times a layer's error
)

COLUMN_TOLERANCES = {
    **dict.fromkeys(("accumulated", "own", "engine", "compiled", "output", "delta"), LAYER_TOLERANCE),
    **dict.fromkeys(("rule", "cost"), HEAD_TOLERANCE),
    **dict.fromkeys(("gradients", "update"), GRADIENT_TOLERANCE),
}


def assert_parity(report, **limits):
    """Check every error in `report`, and return it. `limits` override the tolerances of some columns."""
    assert report.ok, str(report)
    for row in report.layers + report.training:
        for column, error in row.errors.items():
            assert error < (COLUMN_TOLERANCES | limits)[column], f"{column} of layer {row.layer}\n{report}"
    for pair in report.results:
        if pair.differences:
            max_coordinate = max(map(abs, pair.c.xyxy), default=0)
            assert pair.differences[0] < SCORE_TOLERANCE, str(report)
            assert pair.differences[1] < max(PIXEL_TOLERANCE, RELATIVE_BOX_TOLERANCE * max_coordinate), str(report)
    return report
