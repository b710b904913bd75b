import numpy as np
import pytest

from layerlag import probes
from layerlag.kernels.census import Census
from layerlag.probes import census, flush_to_zero

from support.extras import require
from support.scripts import run_script

VALUES = np.float32([1e-39, -1e-38, 1e-25, 0.0, -0.0, 0.0, np.inf, 1.0])
COUNTS = Census(size=8, subnormal=2, tiny=1, zero=3, nonfinite=1)


def test_the_census_is_the_same_in_any_mode():
    with flush_to_zero():
        assert census(VALUES) == COUNTS
    assert census(VALUES.reshape(2, 4).T[::-1]) == COUNTS


def test_lists_scalars_and_complex_numbers():
    assert census([1e-310, 1.0]).subnormal == 1
    assert census(VALUES[0]) == Census(size=1, subnormal=1)
    assert census(VALUES.view(np.complex64)) == COUNTS


@pytest.mark.parametrize("value", ["model.onnx", {"weight": VALUES}, None])
def test_what_is_no_array_is_refused(value):
    with pytest.raises(TypeError, match="array of numbers"):
        census(value)


def test_torch_tensors():
    require("torch")
    import torch

    tensor = torch.from_numpy(VALUES)
    assert census(torch.nn.Parameter(tensor)) == COUNTS
    assert census(tensor.view(torch.bfloat16)[1::2]) == COUNTS
    assert census(torch.tensor([0.0, 1.0, 0.0]).to(torch.float8_e4m3fn)).zero == 2
    assert census(tensor.to_sparse()).subnormal == 2


def test_every_export_loads_and_none_is_a_module():
    assert all(callable(getattr(probes, name)) for name in probes.__all__)


def test_flushing_and_counting_need_no_numpy():
    run_script(
        """
        import sys
        from layerlag.probes import count_subnormal_ops, flush_to_zero, no_subnormals
        assert "numpy" not in sys.modules
        """
    )
