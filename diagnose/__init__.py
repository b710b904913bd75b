"""The layerlag commands, as Python functions that return reports.

Each name is imported on first use, so that the pytest plugin and `layerlag --help` import nothing heavy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerlag.diagnose.advice.baseline import save_baseline
    from layerlag.diagnose.commands.models import assert_fast, clean, compare, diagnose, load_inputs, optimize
    from layerlag.diagnose.commands.scan import scan
    from layerlag.diagnose.inputs import ImageOptions
    from layerlag.kernels.errors import LayerlagError

# The module of each name that is not in commands/models.py.
_MODULES = {
    "ImageOptions": "layerlag.diagnose.inputs",
    "LayerlagError": "layerlag.kernels.errors",
    "save_baseline": "layerlag.diagnose.advice.baseline",
    "scan": "layerlag.diagnose.commands.scan",
}

__all__ = [
    "ImageOptions",
    "LayerlagError",
    "assert_fast",
    "clean",
    "compare",
    "diagnose",
    "load_inputs",
    "optimize",
    "save_baseline",
    "scan",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, f"{__name__}.commands.models")), name)


def __dir__() -> list[str]:
    return list(__all__)
