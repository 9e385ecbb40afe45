"""The errors for missing dependencies: the optional ones, and those that the light installation lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from darknet_py.errors import DarknetError

# The default dependencies that requirements-light.txt omits. Each module has its distribution's name.
OMITTED_PACKAGES = ("av", "cffi", "cloudpickle", "jinja2", "matplotlib", "pycocotools", "torch")


class MissingPackageError(DarknetError, ModuleNotFoundError):  # type: ignore[misc]  # both define `path`
    """A feature needs a package that is not installed."""


def require_package(name: str) -> None:
    """Raise unless the package `name`, whose distribution has the same name, can be imported."""
    if not find_spec(name):
        raise _make_missing_package_error(name)


@contextmanager
def explain_missing_package() -> Iterator[None]:
    """Convert a failed import of one of `OMITTED_PACKAGES` to a one-line error. This is also a decorator."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in OMITTED_PACKAGES:
            raise
        raise _make_missing_package_error(package) from None


def _make_missing_package_error(name: str) -> MissingPackageError:
    return MissingPackageError(f"this feature needs {name}, which is not installed", hint=f"run: pip install {name}")


def require_extra(extra: str, *module_names: str) -> None:
    """Raise unless the top-level modules, which the package's extra `extra` installs, can be imported."""
    if missing := [name for name in module_names if not find_spec(name)]:
        hint = f"in a clone of the project, run: pip install '.[{extra}]'"
        raise DarknetError(f"the optional dependency {', '.join(missing)} is not installed", hint=hint)
