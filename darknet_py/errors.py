"""`DarknetError`, which all invalid input raises, and helpers that format and combine errors."""

import os
import re
from collections.abc import Callable, Iterable, Sequence

# pathlib collapses the two slashes into one, or into a backslash. A password may contain spaces.
_URL = re.compile(r"(?i)([a-z][a-z0-9+]{1,15}:[/\\]{1,2})((?:[^\s/:]*:[^/\n]*@)?\S*?)(?=[:,;'\")]*(?:\s|$))")
_URL_PARAMETER = re.compile(r"\?|/.*?(?=[?&;]|(?<=/)[^/?&;]*=)")


def redact_urls(text: str) -> str:
    """Remove the credentials and the parameters from every URL in `text`.

    Parameters start at the query, or at the first path segment with `=`, since cameras take passwords there.
    """

    def redact_url(match: re.Match[str]) -> str:
        scheme, remainder = match.groups()
        parameter = _URL_PARAMETER.search(remainder)
        end = None if parameter is None else parameter.end() - (parameter[0] == "?")
        return scheme + remainder[remainder.rfind("@") + 1 : end]

    return _URL.sub(redact_url, text)


class DarknetError(ValueError):
    """Invalid input. Its text is `path:line: message; hint`, without the credentials of any URL.

    Args:
        message: What is wrong.
        path: The file that has the error.
        line: The line number in `path`, from 1.
        hint: How to fix the error.
    """

    def __init__(
        self,
        message: str,
        path: str | os.PathLike[str] | None = None,
        line: int | None = None,
        hint: str | None = None,
    ) -> None:
        message, hint = redact_urls(message), hint and redact_urls(hint)
        if path is not None and (redacted_path := redact_urls(str(path))) != str(path):
            path = redacted_path
        super().__init__(message)
        self.message, self.path, self.line, self.hint = message, path, line, hint

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.path, self.line) if part is not None)
        return (f"{location}: " if location else "") + self.message + (f"; {self.hint}" if self.hint else "")


def format_error(error: Exception) -> str:
    """Return the user-facing text of `error`, without URL credentials or an OSError's errno."""
    if isinstance(error, OSError) and error.strerror:
        return redact_urls(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    return redact_urls(str(error))


def raise_combined_errors(errors: Sequence[Exception], max_shown: int = 50) -> None:
    """Raise `errors`, if there are any, as one error that lists up to `max_shown` of them."""
    if len(errors) == 1:
        raise errors[0]
    if errors:
        lines = [f"{len(errors):,} problems:", *map(str, errors[:max_shown])]
        if len(errors) > max_shown:
            lines.append(f"and {len(errors) - max_shown:,} more; `darknet-py check` lists them all")
        raise DarknetError("\n  ".join(lines))


def map_collecting_errors[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to every item, and raise all the resulting input errors as one."""
    results, errors = [], list[Exception]()
    for item in items:
        try:
            results.append(function(item))
        except (DarknetError, OSError) as error:
            errors.append(error)
    raise_combined_errors(errors)
    return results
