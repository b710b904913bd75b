"""Live torch modules: captured as a graph for the analysis, but timed, compared and cleaned in torch itself.

Only `source` is imported by workers, and it and this file import no torch.
"""

import sys
from importlib.util import find_spec

from layerlag.kernels.errors import LayerlagError


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def require_torch() -> None:
    if not find_spec("torch"):
        raise LayerlagError('PyTorch is not installed. In layerlag\'s folder, run: pip install ".[torch]"')
