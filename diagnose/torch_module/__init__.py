"""Live torch modules: captured as a graph for the analysis, but timed, compared and cleaned in torch itself.

Workers import `source`, so neither it nor this file imports torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from layerlag.kernels.errors import LayerlagError

if TYPE_CHECKING:
    from layerlag.diagnose.torch_module.cleaning import clean_module, clean_stored_module
    from layerlag.diagnose.torch_module.diagnosis import diagnose_module, diagnose_stored_module

__all__ = [
    "clean_module",
    "clean_stored_module",
    "diagnose_module",
    "diagnose_stored_module",
    "require_torch",
]


def require_torch() -> None:
    if not find_spec("torch"):
        raise LayerlagError('PyTorch is not installed. In a clone of layerlag, run: pip install ".[torch]"')


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_torch()
    return getattr(
        import_module(f"{__name__}.{'cleaning' if name.startswith('clean') else 'diagnosis'}"), name
    )
