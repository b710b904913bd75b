"""The public `census`, which counts subnormal values, and conversion of torch and MXNet arrays to NumPy."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from layerlag.kernels import census as kernel
from layerlag.kernels.census import Census


def census(array: Any) -> Census:
    """Count the subnormal, tiny, zero and non-finite values, correctly in any floating-point mode.

    A tiny value is normal but below 1.08e-19. The real and imaginary parts of a complex number count as two
    values.
    """
    values = as_array(array)
    if values.dtype.kind == "c":
        return census(values.real) + census(values.imag)
    if values.dtype.kind in "OSU" or values.dtype.names:
        raise TypeError(f"census takes an array of numbers, not {type(array).__name__} of {values.dtype}")
    return kernel.census(values)


def as_array(array: Any) -> np.ndarray:
    """Convert a tensor or an array-like to a NumPy array with the same bits, without a copy if possible.

    For a sparse tensor, the result holds only the stored values.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return np.asarray(array.asnumpy() if hasattr(array, "asnumpy") else array)
    tensor = array.detach()
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    # NumPy has no bfloat16 or float8. ml_dtypes provides them, under the same names as torch.
    if tensor.is_floating_point() and (dtype := getattr(ml_dtypes, str(tensor.dtype).split(".")[1], None)):
        return tensor.cpu().view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(dtype)
    return tensor.numpy(force=True)
