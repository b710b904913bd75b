"""Tools that find, count and flush subnormal floats in an array, a block of code or a whole program.

The package also times code and measures this machine. The public names are imported on first use, so that
loading the pytest plugin imports nothing heavy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerlag.probes.arrays import census
    from layerlag.probes.counting import count_subnormal_ops
    from layerlag.probes.flushing import flush_to_zero
    from layerlag.probes.guard import no_subnormals
    from layerlag.probes.watcher import SubnormalWarning, Watcher

__all__ = ["SubnormalWarning", "Watcher", "census", "count_subnormal_ops", "flush_to_zero", "no_subnormals"]

_MODULE_OF = {
    "SubnormalWarning": "watcher",
    "Watcher": "watcher",
    "census": "arrays",
    "count_subnormal_ops": "counting",
    "flush_to_zero": "flushing",
    "no_subnormals": "guard",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
