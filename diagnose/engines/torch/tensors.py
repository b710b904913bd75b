"""Finds the tensors of a module or a result, and makes tensors from NumPy arrays."""

from typing import Any

import numpy as np
import torch

from layerlag.kernels.floatbits import BFLOAT16
from layerlag.probes.arrays import as_array


def to_tensor(array: np.ndarray) -> Any:
    """A tensor with a copy of the array's values, so that writing to it leaves the array unchanged."""
    copy = np.array(array, dtype=array.dtype.newbyteorder("=") if array.dtype != BFLOAT16 else None)
    if copy.dtype == BFLOAT16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)


def numpy_dtype(dtype: Any) -> np.dtype:
    return as_array(torch.empty(0, dtype=dtype)).dtype


def is_dense(tensor: Any) -> bool:
    """Whether the tensor's values lie in ordinary CPU memory, as those of a NumPy array do."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and (tensor.is_cpu and tensor.layout == torch.strided)
        and not (tensor.is_quantized or tensor.is_nested)
        and torch._C._has_storage(tensor)
    )


def tensors_in(value: Any) -> list[Any]:
    """The tensors in `value`, looking inside lists, tuples, mappings, dataclasses and distributions."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, torch.distributions.Distribution):
        value = [item for name, item in vars(value).items() if name in value.arg_constraints]
    elif hasattr(value, "values") and hasattr(value, "keys"):
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    return (
        [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


def unwrap(module: Any) -> Any:
    """The module inside torch.compile or a data-parallel wrapper."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    return unwrap(module._orig_mod) if "_orig_mod" in module._modules else module


def stored_tensors(module: Any) -> dict[str, Any]:
    """Parameters, buffers and plain tensor attributes by name. A tied tensor has only its first name."""
    attributes = (
        (f"{owner}.{name}".lstrip("."), tensor)
        for owner, part in module.named_modules()
        for name, tensor in plain_tensors(part).items()
    )
    named: dict[int, tuple[str, Any]] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers(), *attributes):
        named.setdefault(id(tensor), (name, tensor))
    return dict(named.values())


def plain_tensors(part: Any) -> dict[str, Any]:
    """The float32 and float64 constants that a module keeps unregistered, such as a filter bank."""
    return {
        name: value
        for name, value in vars(part).items()
        if type(value) is torch.Tensor
        and value.dtype in (torch.float32, torch.float64)
        and (value.is_cpu and value.layout == torch.strided and not value.requires_grad)
    }
