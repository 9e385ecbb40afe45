"""Keep a network's selected methods and generated IR on disk, since producing them takes longer than a pass."""

import hashlib
import pickle
import zlib
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

from darknet_py import __version__

from .compiler import read_cache, write_cache


class Memo:
    """The results of pure functions of this package, by their arguments.

    The file is in the private directory of the machine code, so unpickling it needs no further trust.
    """

    def __init__(self, name: str | None = None) -> None:
        """Load the results that were saved under `name`. Without a name, nothing is loaded or saved."""
        self._key = name and hashlib.sha256(_hash_sources() + name.encode()).hexdigest()
        stored = self._key and read_cache(self._key)
        self._results: dict[Hashable, Any] = pickle.loads(zlib.decompress(stored)) if stored else {}
        self._saved_count = len(self._results)

    def call[R](self, function: Callable[..., R], *arguments: Hashable) -> R:
        """Return `function(*arguments)`, which is computed only once."""
        if (key := (function.__qualname__, arguments)) not in self._results:
            self._results[key] = function(*arguments)
        return self._results[key]

    def save(self) -> None:
        """Write the results to the cache, if any are new."""
        if self._key and len(self._results) > self._saved_count:
            write_cache(self._key, zlib.compress(pickle.dumps(self._results), 1))
            self._saved_count = len(self._results)


@cache
def _hash_sources() -> bytes:
    """Hash the code that computes the results, so that an edit or an upgrade invalidates them."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join([__version__.encode(), *sources])).digest()
