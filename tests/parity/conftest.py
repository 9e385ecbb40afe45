"""The two builds of C Darknet, each started once. DARKNET_LIB names a CPU build of the AlexeyAB fork.

DARKNET_PROGRAMS lists further `darknet` programs to run beside Debian's, separated as in PATH.
"""

import os
import sys
from pathlib import Path

import pytest

from darknet_py.comparison.library import CLibrary

sys.path.append(str(Path(__file__).parent))  # the child process imports c_jobs.py by name


@pytest.fixture(scope="session")
def pjreddie(debian):
    with CLibrary() as library:
        yield library


@pytest.fixture(scope="session")
def alexeyab():
    if not os.environ.get("DARKNET_LIB"):
        pytest.skip("needs DARKNET_LIB, the libdarknet.so of the AlexeyAB fork")
    with CLibrary(os.environ["DARKNET_LIB"]) as library:
        assert library.fork == "alexeyab"
        yield library


@pytest.fixture(params=["darknet", *filter(None, os.environ.get("DARKNET_PROGRAMS", "").split(os.pathsep))])
def executable(request, debian):
    return request.param


@pytest.fixture(params=["pjreddie", "alexeyab"])
def library(request):
    return request.getfixturevalue(request.param)
