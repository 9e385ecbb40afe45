"""Unique file names."""


def make_unique_name(name: str, name_counts: dict[str, int], separator: str) -> str:
    """Return `name`, or `name{separator}2` and so on if it is in use, and record it in `name_counts`.

    The comparison ignores case, as some file systems do.
    """
    unique_name = name
    while unique_name.casefold() in name_counts:
        name_counts[name.casefold()] += 1
        unique_name = f"{name}{separator}{name_counts[name.casefold()]}"
    name_counts[unique_name.casefold()] = 1
    return unique_name
