"""The gate on torch modules, whose work is counted from torch's own operators."""

import warnings

import pytest
from torch import nn
from torch.nn import functional

from layerlag.diagnose import LayerlagError, assert_fast
from layerlag.diagnose.commands.request import VerdictKeywords, request_for
from layerlag.diagnose.diagnosis.diagnosis import diagnose_source
from layerlag.diagnose.opening import open_source
from layerlag.probes.machine import host_machine

from support.counted_runs import without_traps
from support.extras import require
from support.penalty import skip_without_traps
from support.torch_models import Apply, Attention, healthy, image

require("torch")

import torch  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    skip_without_traps()
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates its quantisation
        torch.manual_seed(0)
        yield


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), 1)


def encoded(*lengths):
    return sum(n * (4 * 64 * 64 + 2 * 64 * 128 + 2 * n * 64) for n in lengths)


def quantised_convolution():
    quantise = Apply(lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8))
    return nn.Sequential(quantise, torch.ao.nn.quantized.Conv2d(64, 64, 3), Apply(torch.dequantize))


def quantised_lstm():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(64, 32, 2, bidirectional=True)))


X, PLANES = torch.ones(2, 50, 64), torch.ones(1, 64, 10, 10)
PADDED = {"src": X, "src_key_padding_mask": torch.arange(50) >= torch.tensor([[20], [50]])}
# A module, its input and its multiply-adds. One on bytes counts as a quarter.
PRODUCTS = {
    "linear": (lambda: nn.Linear(64, 96), X, 100 * 64 * 96),
    "convolution": (lambda: nn.Conv2d(64, 32, 3, groups=2), PLANES, 8 * 8 * 32 * 32 * 9),
    "transposed": (lambda: nn.ConvTranspose2d(64, 32, 3, 2), PLANES, 10 * 10 * 64 * 32 * 9),
    "einsum": (lambda: Apply(lambda x: torch.einsum("bik,bjk->bij", x, x)), X, 2 * 50 * 50 * 64),
    "attention": (
        lambda: Apply(lambda x: functional.scaled_dot_product_attention(x, x, x)),
        X[None],
        2 * 2 * 50 * 50 * 64,
    ),
    "encoder": (encoder, X, encoded(50, 50)),
    "padded encoder": (encoder, PADDED, encoded(20, 50)),
    "lstm": (lambda: nn.LSTM(64, 64), X, 100 * 4 * 64 * 128),
    "gru": (lambda: nn.GRU(64, 64), X, 100 * 3 * 64 * 128),
    "bilinear": (lambda: nn.Bilinear(64, 64, 8), (X, X), 100 * 8 * 64 * 64),
    "distances": (lambda: Apply(lambda x: torch.cdist(x, x, p=1)), X, 2 * 50 * 50 * 64),
    "quantised convolution": (quantised_convolution, PLANES, 8 * 8 * 64 * 64 * 9 / 4),
    "quantised lstm": (quantised_lstm, X, 100 * 4 * 4 * 32 * (64 + 32) / 4),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_every_kind_of_product_is_counted(kind):
    build, inputs, multiply_adds = PRODUCTS[kind]
    counted = sum(layer.flops for layer in assert_fast(build(), inputs).layers)
    assert counted == pytest.approx(2 * multiply_adds, rel=0.05)


def test_a_live_report_holds_a_module_to_its_work():
    module, x = healthy(), image()
    baseline = assert_fast(module, x)
    assert_fast(module, x, baseline=baseline, max_growth=1)
    module.blocks[1].project = nn.Conv2d(16, 16, 5, padding=2)
    with pytest.raises(AssertionError, match=r"Layer blocks\.1\.project \(Conv2d\) went from [^;]*$"):
        assert_fast(module, x, baseline=baseline)


def test_inference_is_not_compared_with_a_training_step():
    module, x = healthy(), image()
    for backward, step in ((True, "Add"), (False, "Leave out")):
        with pytest.raises(LayerlagError, match=f"backward pass. {step} --backward"):
            assert_fast(module, x, baseline=assert_fast(module, x, backward=backward), backward=not backward)


def test_a_baseline_passes_between_hosts_that_can_and_cannot_trap(monkeypatch):
    module, x = Attention(), torch.randn(1, 32, 64) / 100

    def here(baseline=None):
        options = request_for(x, {"baseline": baseline}, VerdictKeywords, measure=False).options
        with open_source(module, None, None, options) as opened:
            return diagnose_source(opened.source, opened.options, host_machine())

    recorded = assert_fast(module, x)
    with monkeypatch.context() as patch:
        without_traps(patch)
        exported = here()
        assert "is 1.00× that of" in here(recorded).notes[0]
    assert sum(layer.bytes for layer in exported.layers) > 1.2 * sum(layer.bytes for layer in recorded.layers)
    assert "is 1.00× that of" in assert_fast(module, x, baseline=exported).notes[0]
