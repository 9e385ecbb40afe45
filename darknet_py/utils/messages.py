"""Parts of error messages that quote user input."""

import difflib
from collections.abc import Iterable

from darknet_py.errors import redact_urls


def suggest_closest_match(text: str, candidates: Iterable[str]) -> str | None:
    """Return a hint with the entry of `candidates` that is spelled most like `text`, or None if none is close."""
    spellings = {name.lower(): name for name in candidates}
    matches = difflib.get_close_matches(text[:100].lower(), spellings, n=1, cutoff=0.7)
    return f"did you mean {spellings[matches[0]]}?" if matches else None


def truncate_repr(text: str) -> str:
    """Quote `text`, truncated to 60 characters."""
    text = redact_urls(text)  # truncation could separate a password from its `@`
    return repr(text if len(text) <= 60 else text[:57] + "...")
