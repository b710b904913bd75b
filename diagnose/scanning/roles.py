"""What a stored tensor is for, and whether its census makes it a suspect."""

import re
from collections.abc import Mapping

import numpy as np

from layerlag.diagnose.model.checkpoint import Role, Tensor
from layerlag.kernels.census import Census

_STATISTIC = re.compile(
    r"(running|moving)[_.]?(mean|var|variance)(:\d+)?$|[._]_(mean|variance)$", re.IGNORECASE
)
# What PyTorch's optimisers call their state, which keeps these names when flattened into another format.
_OPTIMISER = re.compile(r"[./](exp_avg|(max_)?exp_avg_sq|momentum_buffer|square_avg)$")
# One tiny value is as likely an epsilon as decay, and a few in a large tensor rarely meet a tiny activation.
_FEWEST_TINY, _ALWAYS_MANY_TINY = 2, 100
_MANY_TINY_SHARE = 0.001


def tensor_role(tensor: Tensor, graph_roles: Mapping[str, Role] | None = None) -> Role:
    """By the graph where there is one, then by the weights file, and failing those by name and shape."""
    if role := (graph_roles or {}).get(tensor.name) or tensor.role:
        return role
    if _STATISTIC.search(tensor.name):
        return "statistic"
    if _OPTIMISER.search(tensor.name):
        return "optimiser"
    return "filters" if len(tensor.shape) in (4, 5) and tensor.name.endswith("weight") else "weight"


def is_suspect(dtype: np.dtype, count: Census, role: Role) -> bool:
    # float16's subnormals are ordinary numbers in the float32 that a CPU computes in.
    if role in ("statistic", "optimiser") or dtype.name == "float16":
        return False
    many = min(max(_FEWEST_TINY, _MANY_TINY_SHARE * count.size), _ALWAYS_MANY_TINY)
    return count.subnormal > 0 or count.tiny >= many
