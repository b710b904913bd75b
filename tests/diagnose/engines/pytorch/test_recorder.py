"""Modules counted in torch itself, against the hardware's count of a plain call."""

import copy
import warnings
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest

from layerlag.diagnose import assert_fast, clean, compare, diagnose
from layerlag.diagnose.engines.protocol import TrapBudget

from support.extras import require
from support.penalty import skip_without_traps

require("torch")

import torch  # noqa: E402
from torch import nn  # noqa: E402

from layerlag.diagnose.execution.opened_model import OpenedModel  # noqa: E402
from layerlag.diagnose.execution.options import Options  # noqa: E402
from layerlag.diagnose.opening import open_source  # noqa: E402
from layerlag.diagnose.subnormals import analysis, hardware_check, run_analysis  # noqa: E402

from support.counted_runs import without_traps  # noqa: E402
from support.torch_models import (  # noqa: E402
    Apply,
    Attention,
    Unpooling,
    decayed,
    hardware_count,
    healthy,
    image,
)


@pytest.fixture(autouse=True)
def _seeded():
    skip_without_traps()
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates its quantisation, TorchScript and this exporter
        torch.manual_seed(0)
        yield


def counts(module, inputs, **options):
    return assert_fast(module, inputs, float("inf"), **options)


def saturated(activation):
    return nn.Sequential(nn.Linear(64, 512), activation), (torch.randn(64, 64) * 120,)


def decayed_linear(width=64):
    module = nn.Sequential(nn.Linear(width, width), nn.ReLU())
    module[0].weight.data[::4] *= 1e-38
    return module


def quantised():
    module, arguments = saturated(nn.Sigmoid())
    return torch.ao.quantization.quantize_dynamic(module), arguments


def encoder():
    module = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    module.linear1.weight.data[:16] *= 1e-38
    return module, (torch.randn(2, 32, 32),)


def channels_last():
    x = torch.randn(2, 16, 32, 32)
    x[:, 0] *= 1e-39
    return nn.BatchNorm2d(16), (x.contiguous(memory_format=torch.channels_last),)


class Inferring(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = decayed_linear()

    @torch.inference_mode()
    def forward(self, x):
        return self.body(x)


def branching(x):
    return x * 1e-30 if x.sum() > 0 else x


# The module with its arguments, the first cause, and the operator that stalls the most.
CASES = {
    "gates": (lambda: (nn.LSTM(32, 64), (torch.randn(25, 16, 32) * 150,)), "LSTM.output", "rnn_layer"),
    "silu": (lambda: saturated(nn.SiLU()), "1.output", "silu"),
    "unpooling": (lambda: (Unpooling(), (image(),)), "down.weight", "convolution"),
    "quantised": (quantised, "1.output", "sigmoid"),
    "script": (lambda: (torch.jit.script(decayed_linear()), (torch.randn(8, 64),)), "0.weight", "addmm"),
    "fused": (encoder, "linear1.weight", "transformer_encoder_layer"),
    "self-attention": (
        lambda: (nn.MultiheadAttention(32, 2, batch_first=True), (torch.randn(2, 32, 32) * 12,) * 3),
        "MultiheadAttention.output",
        "native_multi_head_attention",
    ),
    "channels-last": (channels_last, "input", "batch_norm"),
    "inference-mode": (lambda: (Inferring(), (torch.randn(8, 64),)), "body.0.weight", "addmm"),
    "branch": (lambda: (Apply(branching), (torch.full((64, 256), 1e-12),)), "x", "mul"),
    "bfloat16": (
        lambda: (Apply(lambda x: x * 0.3), (torch.full((64, 256), 1e-39).bfloat16(),)),
        "x",
        "mul",
    ),
}


@pytest.mark.parametrize(("build", "cause", "operator"), CASES.values(), ids=CASES)
def test_the_count_is_the_hardwares_with_its_cause_and_operator(build, cause, operator):
    module, arguments = build()
    report = counts(module.eval(), arguments)
    real = hardware_count(torch.no_grad()(lambda: module(*arguments)))
    assert report.summary.subnormal_ops == sum(layer.subnormal_ops for layer in report.layers) == real > 0
    assert report.causes[0].tensor == cause
    assert report.reaches("problem")
    worst = max(report.layers, key=lambda layer: layer.subnormal_ops)
    assert operator in next(iter(worst.operators))
    assert worst.basis == "hardware"


def test_an_operator_is_blamed_for_the_stalls_that_its_values_cause_later():
    module = nn.Sequential(nn.Softmax(-1), nn.Dropout(), nn.Linear(64, 64))
    (cause,) = counts(module, torch.randn(32, 64) * 30).causes
    assert (cause.kind, cause.path, cause.layers[0]) == ("operator", ["0", "2"], "2")


def test_arithmetic_outside_torch_is_no_all_clear():
    with pytest.raises(AssertionError, match="cause x"):
        assert_fast(Apply(lambda x: torch.from_numpy(x.numpy() * 1e-20)), torch.full((64, 256), 1e-20))


def test_a_module_with_no_export_is_timed_and_says_what_it_lacks():
    report = diagnose(Unpooling(), image())
    assert all(layer.seconds for layer in report.layers)
    assert any("single layers were left out" in note for note in report.notes)
    assert clean(Unpooling(), image()).summary.engine == "torch"


def test_a_fast_module_and_its_slow_export_are_told_apart(tmp_path):
    module, x = Attention().eval(), torch.randn(1, 64, 64)
    torch.onnx.export(module, (x,), export := tmp_path / "attention.onnx", dynamo=False)
    assert_fast(module, x)
    for report in (compare(export, module, x), compare(module, export, x)):
        assert report.conclusion.startswith(f"Subnormals slow only {export} in onnxruntime")
        assert {report.summary.engine, report.fast_summary.engine} == {"torch", "onnxruntime"}


def test_two_modules_are_compared_layer_by_layer():
    report = compare(decayed(), healthy(), image())
    assert (report.first_difference, report.follows) == ("blocks.1.bn", "activations")
    assert sum(pair.slow_ops - pair.fast_ops for pair in report.pairs) == report.summary.subnormal_ops


@dataclass(slots=True)
class Memory:
    keys: list
    calls: int = 0


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.noise = nn.Linear(64, 64), torch.Generator()
        self.cache = {"rows": [torch.full((1, 64), 1e-39) for _ in range(8)], "log": deque()}

    def forward(self, x, memory):
        self.key.weight.data += 1
        self.cache["rows"].append(self.cache["rows"][0])
        self.cache["log"].append(torch.rand(1, generator=self.noise))
        memory.keys[0].mul_(2)
        memory.keys.append(self.key(x))
        memory.calls += 1
        return x @ torch.cat([*self.cache["rows"], *memory.keys]).T


def test_caches_in_the_module_and_its_arguments_are_counted_as_given_and_left_so():
    module, x, memory = Remembering(), torch.randn(16, 64), Memory([torch.ones(4, 64)])

    def state():
        tensors = module.key.weight, module.noise.get_state(), *memory.keys
        return [tensor.tolist() for tensor in tensors], [*map(len, module.cache.values())], memory.calls

    before, copies = state(), [(Remembering(), copy.deepcopy(memory)) for _ in range(2)]
    report = diagnose(module, (x, memory))
    assert state() == before

    def call_a_copy():
        fresh, its_memory = copies.pop()
        fresh(x, its_memory)

    assert report.summary.subnormal_ops == hardware_count(torch.no_grad()(call_a_copy)) > 0
    assert report.causes[0].tensor.startswith("cache.rows.")
    assert list(report.inputs.shapes) == ["x", "memory.keys.0"]


def test_a_state_is_fed_back_without_an_export():
    module = Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x)) * 1e-4)
    assert counts(module, torch.rand(64, 64), state="0=x", steps=14).summary.worst_step >= 7


def ruled(module, example):
    """Runs the analysis in this process, where the trap budget can be changed."""
    with open_source(module, None, None, Options(inputs=example)) as opened:
        model = OpenedModel(opened.source)
        case = analysis.choose_analysis(model).count(model.samples(opened.options), 16)
        with case.deployed() as engine:
            checked = hardware_check.check_on_hardware(case, engine, opened.options)
        return checked, checked.causes()


@pytest.fixture
def few_traps(monkeypatch):
    monkeypatch.setattr(run_analysis, "_USUAL_BUDGET", TrapBudget(0, 3000))
    monkeypatch.setattr(run_analysis, "_TRIAL_TRAPS", 3000)


def test_past_the_trap_budget_a_layer_is_sampled_and_says_so(few_traps):
    module, x = decayed_linear(128), torch.randn(32, 128)
    module[0].bias.data[1] = 1e-9  # a tiny value that causes no stall
    checked, causes = ruled(module, x)
    ran, real = checked.case.run, hardware_count(torch.no_grad()(lambda: module(x)))
    assert ran.subnormal_ops == pytest.approx(real, rel=0.2)
    assert sum(item.stalls.traps for item in ran.operators) < real / 2
    assert [item.count.basis for item in ran.affected] == ["estimated"]
    assert "estimated from part of the data" in checked.notes[-1]
    assert (causes[0].tensor, causes[0].share) == ("0.weight", pytest.approx(1, abs=0.05))
    assert causes[0].removed_alone is None


def test_an_operator_that_exceeds_the_trap_budget_is_no_all_clear(few_traps):
    x = torch.full((8, 4096), 1e-39)
    assert "too many subnormals" in ruled(Apply(lambda x: x.cummax(1)[0]), x)[0].doubt


def test_a_host_that_cannot_trap_simulates_the_export_and_says_so(monkeypatch):
    without_traps(monkeypatch)
    checked, causes = ruled(decayed(), image())
    assert {item.count.basis for item in checked.case.run.affected} <= {"simulated", "estimated"}
    assert causes[0].tensor == "blocks.1.bn.weight"
    assert "ONNX export" in checked.case.notes()[0]


def test_numpy_inputs_reach_a_bfloat16_module():
    assert not counts(healthy().bfloat16(), np.ones((1, 3, 8, 8))).summary.subnormal_ops
