"""Column alignment of text tables."""

from darknet_py.utils.tables import format_table


def test_columns_align_with_wide_and_combining_characters():
    rows = [("class", "boxes", "AP"), ("汽车", 7, "100%"), ("cafe\u0301",)]
    assert format_table(rows, indent=" ").split("\n") == [
        " class  boxes    AP",
        " 汽车       7  100%",
        " cafe\u0301",
    ]
