"""Advice for torch modules. A fake clock makes the decisions, and the printed code is run as written."""

import copy
import itertools
import threading
import warnings
from dataclasses import replace

import pytest
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn.utils import parametrizations, prune

import layerlag
from layerlag.diagnose import diagnose
from layerlag.diagnose.advice import torch_modules
from layerlag.diagnose.engines.live_source import LIVE
from layerlag.diagnose.engines.torch.arguments import Arguments
from layerlag.diagnose.engines.torch.live import ModuleInstance
from layerlag.diagnose.engines.torch.tensors import tensors_in
from layerlag.diagnose.engines.torch.variants import ChangedModule
from layerlag.diagnose.execution.opened_model import OpenedModel
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.experiments.loaded_model import DeployedModel, OnnxModel
from layerlag.diagnose.experiments.timing import Flushing
from layerlag.diagnose.opening import open_source
from layerlag.diagnose.render.content.findings import measured_gain, rank_findings
from layerlag.probes.trap.counter import why_cannot_trap

from support.cli import run_here
from support.clock import fake_clock
from support.extras import require
from support.penalty import skip_without_traps
from support.priced import price
from support.torch_models import Apply

require("torch")

import torch  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates TorchScript and the older weight norm
        torch.manual_seed(0)
        yield


@pytest.fixture
def clock(monkeypatch):
    """Sets the seconds that the variants take in turn. The original takes 1, or `original`."""

    def set_times(*variants, original=1.0):
        waiting = iter(variants)

        def seconds(model, feeds):
            if isinstance(model, OnnxModel):
                return original / 100
            if isinstance(model, DeployedModel) or not isinstance(model.instance(feeds), ChangedModule):
                return original
            return itertools.cycle(each if isinstance(each := next(waiting), list) else [each])

        fake_clock(monkeypatch, seconds)
        monkeypatch.setattr(torch_modules, "run_in_worker", in_this_process)

    return set_times


def in_this_process(_worker, work, *arguments):
    return work(*arguments)


def advice(module, inputs, engines=(), thorough=False, **known):
    with open_source(module, None, None, Options(inputs=inputs)) as opened:
        usual = {
            "seconds": 0.01,
            "spatial_share": 0.0,
            "weight_bytes": 0,
            "export_seconds": 1 if engines else None,
        }
        sample, options = (
            opened.options.inputs.samples[0],
            replace(opened.options, deploy=engines, thorough=thorough),
        )
        profile = torch_modules.ModuleProfile(source=opened.source, sample=sample, **usual | known)
        return torch_modules.advise_module(profile, OpenedModel(opened.source).deployed(), options)


def follow(finding, module, **inputs):
    """Runs the line, checks the outputs against those before it, and returns the inputs after it."""
    with torch.no_grad():
        expected = tensors_in(module.eval()(**inputs))
        variables = {"torch": torch, "module": module, **inputs}
        exec(finding.command, variables)
        inputs = {name: variables[name] for name in inputs}
        for old, new in zip(expected, tensors_in(module(**inputs)), strict=True):
            tolerance = max(1e-5, 8 * torch.finfo(old.dtype).eps)
            torch.testing.assert_close(new.double(), old.double(), rtol=tolerance, atol=tolerance)
    return inputs


def pooling(rank=2):
    conv, pool = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "MaxPool"))
    return nn.Sequential(conv(8, 8, 3), pool(3, 1, 1)), torch.randn(1, 8, *[8] * rank)


def dense(wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(16, 16)), nn.ReLU(), wrap(nn.Linear(16, 4))), torch.randn(2, 16)


def pruned(layer):
    return prune.random_unstructured(layer, "weight", 0.5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_slow_type_is_cured_by_its_line(clock, dtype):
    module, x = (item.to(getattr(torch, dtype)) for item in pooling())
    clock(0.25)
    (finding,) = advice(module, x).findings
    assert (finding.code, finding.severity, finding.speedup) == ("slow-dtype", "advice", 4)
    assert dtype in finding.headline
    assert module[0].weight.dtype == x.dtype
    assert follow(finding, module, input=x)["input"].dtype == module[0].weight.dtype == torch.float32


def test_the_line_converts_tensors_inside_an_argument(clock):
    module, x, state = nn.LSTM(8, 8).double(), torch.randn(3, 1, 8).double(), torch.randn(2, 1, 1, 8).double()
    clock(0.5)
    follow(advice(module, (x, tuple(state))).findings[0], module, input=x, hx=tuple(state))


@pytest.mark.parametrize(("rank", "layout"), [(2, torch.channels_last), (3, torch.channels_last_3d)])
def test_the_memory_format_is_changed_by_its_line(clock, rank, layout):
    module, x = pooling(rank)
    clock(0.2)
    (finding,) = advice(module, x, spatial_share=0.9).findings
    assert finding.code == "memory-format"
    assert module[0].weight.is_contiguous()
    for tensor in (follow(finding, module, input=x)["input"], module[0].weight):
        assert tensor.is_contiguous(memory_format=layout)


WRAPPERS = {
    "pruned": pruned,
    "pruned twice and in its bias": lambda layer: prune.l1_unstructured(pruned(pruned(layer)), "bias", 1),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "older weight norm": nn.utils.weight_norm,
    "older spectral norm": nn.utils.spectral_norm,
    "mixed": lambda layer: pruned(layer) if layer.out_features == 4 else parametrizations.orthogonal(layer),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_recomputed_weights_are_made_plain_by_its_line(clock, kind):
    module, x = dense(WRAPPERS[kind])
    names, before = set(module.state_dict()), module.eval()(x)
    clock(0.5)
    (finding,) = advice(module, x).findings
    assert finding.code == "pruning-mask"
    assert set(module.state_dict()) == names
    assert torch.equal(module(x), before)
    follow(finding, module, input=x)
    assert set(module.state_dict()) == {"0.weight", "0.bias", "2.weight", "2.bias"}


@pytest.mark.parametrize("seconds", [1.0, 2.0, [0.2, 0.2, 5.0, 5.0]], ids=["same", "slower", "undecided"])
def test_only_a_decided_gain_is_advice(clock, seconds):
    clock(seconds)
    result = advice(*dense(pruned))
    assert [trial.code for trial in result.experiments] == ["pruning-mask"]
    assert not result.findings


def test_a_healthy_module_gets_no_advice(clock):
    assert advice(*dense()) == torch_modules.ModuleAdvice()
    clock(0.88)
    result = advice(*pooling(), spatial_share=0.9)
    assert result.experiments[0].speedup > 1
    assert not result.findings


def test_causes_come_by_their_gain_and_none_takes_anothers_credit(clock):
    module, x = (item.double() for item in pooling())
    pruned(module[0])
    for times, codes in (
        ((0.5, 0.25, 0.1), ["memory-format", "pruning-mask", "slow-dtype"]),
        ((0.1, 0.25, 0.5), ["slow-dtype", "pruning-mask"]),
    ):
        clock(*times)
        assert [finding.code for finding in advice(module, x, spatial_share=1).findings] == codes


@pytest.mark.parametrize(
    ("last", "words"),
    [(lambda x: x.view(1, -1), "view size"), (lambda x: x + x.stride(1), "moves an output")],
)
def test_a_change_that_breaks_the_module_is_a_note(clock, last, words):
    module, x = pooling()
    clock(0.1)
    result = advice(module.append(Apply(last)), x, spatial_share=1)
    assert not result.findings
    assert words in result.notes[0]


class Awkward(nn.Module):
    """It has a lock, a state, random outputs, and a method of its own in an attribute."""

    def __init__(self):
        super().__init__()
        self.lock, self.step, self.history = threading.Lock(), self.compute, []
        self.layer = pruned(nn.Linear(16, 16).double())
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def compute(self, x):
        return self.layer(x)

    def forward(self, x):
        with self.lock:
            self.history.append(self.calls.add_(1).item())
            return self.step(x) * len(self.history) * self.calls + torch.rand(16, dtype=torch.float32)


def test_a_module_that_refuses_deepcopy_is_advised_and_left_as_found(clock):
    module, x, seen = Awkward(), torch.randn(2, 16).double(), []
    with pytest.raises((TypeError, RuntimeError)):
        copy.deepcopy(module)
    module.layer.register_forward_hook(lambda *_: seen.append(True))
    module(x).sum().backward()

    def state():
        layer, tensors = module.layer, module.state_dict(keep_vars=True)
        objects = (*tensors.values(), layer.weight, layer.weight_orig.grad)
        return (
            [(id(item), item.data_ptr(), item.dtype, item.tolist()) for item in objects],
            (list(tensors), list(layer._forward_pre_hooks), list(layer._forward_hooks)),
            (module.training, list(module.history), torch.get_rng_state().tolist()),
        )

    before = state()
    clock(0.25, 0.5)
    assert [finding.code for finding in advice(module, x).findings] == ["slow-dtype", "pruning-mask"]
    assert state() == before


def test_torchscript_is_changed_only_in_a_copy(clock):
    module, x = (item.double() for item in dense())
    scripted = torch.jit.script(module)
    clock(0.5)
    assert advice(scripted, x).findings[0].code == "slow-dtype"
    assert torch.equal(scripted(x), module(x))
    assert {item.dtype for item in scripted.parameters()} == {torch.float64}


def test_a_saved_program_is_told_how_to_get_advice(tmp_path):
    module, x = (item.double() for item in dense())
    torch.jit.trace(module, x).save(tmp_path / "net.pt")
    notes = diagnose(tmp_path / "net.pt", x.numpy(), trust=True).notes
    assert any("float32. For that, load it in Python" in note for note in notes)


def test_a_large_or_slow_module_waits_for_thorough(clock, monkeypatch):
    module, x = dense(pruned)
    clock(0.5)
    slow = advice(module, x, seconds=30.0)
    monkeypatch.setattr(torch_modules, "_QUICK", replace(torch_modules._QUICK, added_bytes=1000))
    for result in (slow, advice(module, x)):
        assert not result.experiments
        assert "--thorough" in result.notes[0]
    assert advice(module, x, seconds=30.0, thorough=True).findings


def test_a_copy_shares_the_weights_that_it_does_not_change(clock):
    module, x = dense()
    pruned(module[2])
    memory = set()
    module[0].register_forward_hook(lambda layer, *_: memory.add((id(layer), layer.weight.data_ptr())))
    clock(0.5)
    advice(module, x)
    assert len(memory) == 2
    assert {address for _, address in memory} == {module[0].weight.data_ptr()}


def test_another_engine_is_checked_timed_and_listed_after_the_cause(clock):
    clock(50.0, original=100.0)
    result = advice(*dense(pruned), engines=["onnxruntime"])
    assert [finding.code for finding in result.findings] == ["pruning-mask", "faster-engine"]
    assert result.findings[1].speedup > result.findings[0].speedup
    assert result.experiments[1].max_error <= 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_another_engines_line_writes_a_model_with_the_same_outputs(clock, tmp_path, monkeypatch, dtype):
    module = nn.Sequential(nn.Linear(16, 4), nn.ReLU()).to(dtype)
    x = torch.randn(2, 16).to(dtype)
    clock(100.0, original=100.0)
    (finding,) = advice(module, x, engines=["onnxruntime"]).findings
    monkeypatch.chdir(tmp_path)
    price(monkeypatch)
    exec(finding.command, {"layerlag": layerlag, "module": module, "inputs": x})
    (written,) = ReferenceEvaluator("model.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(written), module(x), rtol=1e-2, atol=1e-3)


def test_an_export_that_holds_only_for_its_own_input_is_no_advice(clock):
    module, x = dense()
    clock(original=100.0)
    module.insert(0, Apply(lambda x: x / x.abs().max().item()))
    result = advice(module, x, engines=["onnxruntime"])
    assert not result.findings
    assert "test_torch_modules.py" in result.notes[0]


def test_another_engines_line_for_a_model_folder_writes_a_folder(clock, tmp_path, monkeypatch):
    require("hf")
    from support import model_folders

    monkeypatch.chdir(tmp_path)
    model_folders.bert(tmp_path / "bert-1.5")
    clock(100.0, original=100.0)
    (finding,) = advice("bert-1.5", None, engines=["onnxruntime"]).findings
    assert finding.command == "layerlag optimize bert-1.5 -o bert-1.5-fast"
    assert run_here(finding.command)[0] == 0 and (tmp_path / "bert-1.5-fast/onnx/model.onnx").exists()


def test_a_layer_whose_result_is_dropped_does_not_rule_out_an_export(clock):
    module, x = dense()
    dropping = Apply(lambda x: (dropping.unused(x), x)[1])
    dropping.unused = nn.Linear(4, 4)
    clock(original=100.0)
    assert advice(module.append(dropping), x, engines=["onnxruntime"]).findings[0].code == "faster-engine"


def test_another_engine_follows_the_cause_in_the_report_whatever_it_gains(clock):
    clock(50.0, original=100.0)
    report = diagnose(*dense(pruned), deploy=["torch", "onnxruntime"])
    assert [finding.code for finding in report.findings[:2]] == ["pruning-mask", "faster-engine"]
    assert [finding.code for finding in rank_findings(report.findings, measured_gain)[:1]] == ["pruning-mask"]


def test_diagnose_leads_with_the_cause_and_leaves_a_training_step_alone(clock):
    module, x = dense(pruned)
    clock(0.5)
    first = diagnose(module, x).findings[0]
    assert (first.code, first.speedup) == ("pruning-mask", 2)
    assert set(first.layers) <= {"0", "1", "2"}
    if not why_cannot_trap():
        assert not [finding for finding in diagnose(module, x, backward=True).findings if finding.speedup]


def test_a_layer_is_timed_without_the_observer_and_a_run_without_its_input_copy(monkeypatch):
    modes, events = [], []
    module = nn.Sequential(Apply(lambda x: modes.append(torch._C._len_torch_function_stack()) or x.add_(1)))
    with open_source(module, None, None, Options(inputs=torch.zeros(4))) as opened:
        live, feeds = LIVE[opened.source.captured], opened.options.inputs.samples[0].feeds
        with live.borrow() as snapshot:
            instance = ModuleInstance(live, snapshot, {})
            instance.observe(feeds)
            instance.reset()
            monkeypatch.setattr(Arguments, "tensors", lambda *_: events.append("copy"))
            assert instance.infer(feeds)[0].tolist() == [1] * 4
    assert not any(modes)
    assert not events
    assert list(instance.profile().seconds) == ["0"]


class SparseProduct(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.eye(16).to_sparse())
        self.second = nn.Parameter(torch.eye(16).to_sparse_csr())

    def forward(self, x):
        return self.second @ (self.weight @ x)


def test_sparse_storage_is_made_dense_by_its_line(clock):
    module, x = nn.Sequential(SparseProduct()), torch.randn(16, 4)
    clock(0.25)
    (finding,) = advice(module, x).findings
    assert (finding.code, finding.speedup) == ("sparse-storage", 4)
    assert module[0].weight.is_sparse
    follow(finding, module, input=x)
    assert module[0].weight.layout == module[0].second.layout == torch.strided


class Copying(nn.Module):
    def forward(self, x):
        needless = x.T.contiguous()
        needed = x.T.contiguous().view(-1)
        return needless[0] + needed[0]


def test_only_a_copy_that_the_module_runs_without_is_called_needless(clock, monkeypatch):
    monkeypatch.setattr("layerlag.diagnose.engines.torch.variants._LEAST_COPY_SHARE", 0)
    clock(0.5)
    (finding,) = advice(Copying(), torch.randn(8, 8)).findings
    assert (finding.code, finding.command) == ("needless-copy", None)
    assert finding.fix.endswith(f" at {__file__}:{Copying.forward.__code__.co_firstlineno + 1}.")
    assert "contiguous" not in vars(torch.Tensor)


def test_weights_that_an_export_folds_into_subnormals_are_named_and_cleaned():
    module = nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()).eval()
    for layer in module[:2]:
        layer.weight.data[::4] *= 1e-19
    module[1].bias.data[::4], module[1].running_mean[::4] = -1, 0.1
    report = diagnose(module, x := torch.randn(1, 16, 10, 10))
    if why_cannot_trap() is None:
        (finding,) = (each for each in report.findings if each.code == "other-deployment")
        assert "0.weight" in finding.message and "1.weight" in finding.message
        summary = eval(finding.command, {"layerlag": layerlag, "module": module, "inputs": x}).summary
        assert summary.subnormal_ops_before > 0 == summary.subnormal_ops_after


@pytest.mark.parametrize(
    ("flushing", "as_it_is", "promised", "words"),
    [
        (Flushing.BOTH, 1.1, None, "before and after the change, the gain is 2.80×"),
        (Flushing.BOTH, 1.6, 1.6, "before and after the change, the gain is 2.80×"),
        (Flushing.OFF, 1.6, 1.6, "1.60× faster"),
        (Flushing.ON, 1.1, 2.8, "Both runs had flush-to-zero on"),
    ],
)
def test_the_gain_is_that_of_the_mode_that_the_model_runs_in(
    flushing, as_it_is, promised, words, monkeypatch
):
    def timer(model, _feeds, flush):
        return lambda: 1 / (2.8 if flush else as_it_is) if isinstance(model, OnnxModel) else 1.0

    monkeypatch.setattr("layerlag.diagnose.experiments.timing.timer", timer)
    monkeypatch.setattr(torch_modules, "run_in_worker", in_this_process)
    result = advice(*dense(), engines=["onnxruntime"], flushing=flushing)
    assert [finding.speedup for finding in result.findings] == pytest.approx([promised] if promised else [])
    assert words in " ".join([*result.notes, *(finding.message for finding in result.findings)])


def test_a_fourier_transform_gets_no_efficiency():
    skip_without_traps()
    report = diagnose(Apply(torch.fft.rfft), torch.randn(16, 1021))
    assert [layer.flops_are_lower_bound for layer in report.layers] == [True]
    assert report.breakdown.efficiency is None and not report.breakdown.laggards
    assert "peak" not in report.breakdown.conclusion
