"""Tells the tensors whose type says float, and whose bits are packed integers."""

import itertools
import re
from collections.abc import Container

import numpy as np

from layerlag.diagnose.model.checkpoint import Tensor
from layerlag.kernels import floatbits
from layerlag.kernels.census import census

# What bitsandbytes stores beside a packed weight, and what GPTQ, AWQ, HQQ and compressed-tensors call one.
_COMPANIONS = (".absmax", ".quant_map", ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_NAME = re.compile(r"(^|[./])(qweight|qzeros|W_q|weight_packed|packed_weight)$")
_MOST_CHUNKS, _ENOUGH_TAME = 4, 1024
# No weight is beyond 2 to the power of this, but for a mask or a limit, and those repeat one value.
_WILD_EXPONENT, _WILD_SHARE, _FEWEST_WILD_EXPONENTS = 32, 0.02, 4


def is_packed(tensor: Tensor, names: Container[str]) -> bool:
    """`names` are those of its checkpoint's tensors."""
    if _NAME.search(tensor.name) or any(tensor.name + suffix in names for suffix in _COMPANIONS):
        return True
    return floatbits.is_float(tensor.dtype) and _has_wild_exponents(tensor)


def _has_wild_exponents(tensor: Tensor) -> bool:
    """Packed codes fill the exponent too, so some values are huge. Decay makes only tiny ones."""
    bias, shift = floatbits.exponent_bias(tensor.dtype), floatbits.mantissa_bits(tensor.dtype)
    counts = np.zeros(2 * bias + 2, np.int64)
    wild = 2.0**_WILD_EXPONENT
    pieces = ((chunk, seen) for chunk in tensor.chunks() if (seen := census(chunk, wild)).zero < seen.size)
    for chunk, seen in itertools.islice(pieces, _MOST_CHUNKS):
        # Nearly every tensor is cleared here, far sooner than by a histogram.
        if not counts.any() and seen.size - seen.zero == seen.subnormal + seen.tiny >= _ENOUGH_TAME:
            return False
        bits = floatbits.magnitude_bits(chunk)
        counts += np.bincount((bits[bits != 0] >> shift).astype(np.intp), minlength=len(counts))
    huge = counts[bias + _WILD_EXPONENT :]
    return bool(huge.sum() >= _WILD_SHARE * counts.sum() and np.count_nonzero(huge) >= _FEWEST_WILD_EXPONENTS)
