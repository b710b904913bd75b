"""Optional libraries: a test skips without one, unless LAYERLAG_REQUIRE says that it must be there."""

import os
from importlib.util import find_spec

import pytest

_MODULES = {
    "opencl": "pyopencl",
    "cuda": "nvidia",
    "dask": "distributed",
    "opencv": "cv2",
    "hf": "transformers",
    "litert": "ai_edge_litert",
}


def require(name):
    """Skip the test, or the module, unless the extra `name` is installed. Does not import it."""
    try:
        found = find_spec(_MODULES.get(name, name))
    except ModuleNotFoundError:
        found = None
    if not found:
        unavailable(name, f"the {name} extra is not installed")


def is_required(name):
    return name in os.environ.get("LAYERLAG_REQUIRE", "").replace(",", " ").split()


def unavailable(name, reason):
    """Skip, or fail where LAYERLAG_REQUIRE (such as `opencl,cuda,mxnet,torch`) lists `name`."""
    if is_required(name):
        pytest.fail(f"{reason}, and LAYERLAG_REQUIRE lists {name}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)
