"""`diagnose` and `clean` on live modules."""

import sys
from collections import namedtuple

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, assert_fast, clean, diagnose
from layerlag.kernels.fpmode import Flush, get_flush
from layerlag.probes import census, count_subnormal_ops, flush_to_zero, no_subnormals

from support.extras import require
from support.penalty import penalty, skip_without_traps

require("torch")

import safetensors.torch  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402

from support.torch_models import DECAYED, Apply, bits, decayed, healthy, image  # noqa: E402

GAMMA = "blocks.1.bn.weight"


def counts(module, inputs=None, **options):
    """A diagnosis with no timing."""
    return assert_fast(module, inputs, float("inf"), **options)


@pytest.fixture(scope="module")
def report():
    return diagnose(decayed(), image())


def test_decayed_gammas_are_named_as_the_cause(report):
    assert [(cause.tensor, cause.kind, cause.channels) for cause in report.causes] == [
        (GAMMA, "weight", DECAYED)
    ]
    assert report.reaches("problem")
    assert {layer.name for layer in report.layers if layer.subnormal_ops} == {
        "blocks.1.bn",
        "blocks.1.project",
    }


def test_layers_have_the_modules_names_and_torchs_times(report):
    block = [".conv", ".bn", ".relu", ".project", ":add", ".relu#2"]
    names = ["stem", *(f"blocks.{index}{part}" for index in (0, 1) for part in block), "mean", "head", "mul"]
    assert [layer.name for layer in report.layers] == names
    assert [layer.op for layer in report.layers[:3]] == ["Conv2d", "Conv2d", "BatchNorm2d"]
    assert all(layer.seconds > 0 and layer.fused_into is None for layer in report.layers)
    assert (report.model, report.format, report.summary.engine) == ("Net", "torch", "torch")
    assert "torch" in {replay.engine for layer in report.layers for replay in layer.replays}


def test_exact_counts_in_torch():
    skip_without_traps()
    module = decayed().eval()
    summary = diagnose(module, image(), exact=True, target="host").summary
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with count_subnormal_ops() as counted, torch.no_grad():
        module(image())
    torch.set_num_threads(threads)
    assert summary.hardware_ops == summary.subnormal_ops == counted.total > 0


def test_a_real_penalty_is_measured_in_torch():
    with penalty():
        summary = diagnose(decayed(), image(12)).summary
    assert summary.measured_slowdown is not None
    assert summary.verdict.index("measured") < summary.verdict.index("projected")


class Restless(nn.Module):
    """A module that changes every kind of state that it holds on each call."""

    def __init__(self):
        super().__init__()
        self.net, self.calls = decayed(), 0
        self.register_buffer("total", torch.zeros(1))
        self.register_buffer("last", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.last = x
        return self.net(x.add_(torch.rand_like(x)))


def test_the_module_and_the_process_are_left_as_found():
    module, example = Restless(), image()
    module.net.blocks[0].eval()
    loss = module.net(example.clone())["logits"].sum()

    def state():
        parts = [(part.training, len(part._forward_hooks)) for part in module.modules()]
        process = torch.get_rng_state().tolist(), torch.get_num_threads(), "onnxruntime" in sys.modules
        return bits(module.state_dict()), module.calls, module.last.shape, parts, process, example.tolist()

    before = state()
    with flush_to_zero():
        assert diagnose(module, example).causes[0].tensor == f"net.{GAMMA}"
        assert get_flush() == Flush.ON
    assert state() == before
    loss.backward()


@pytest.mark.parametrize(
    "form",
    [
        lambda x: (x, 2.0),
        lambda x: {"gain": 3, "image": x},
        lambda x: x.double().numpy(),
        lambda x: x.repeat_interleave(2, -1)[..., ::2].requires_grad_(),
    ],
    ids=["tuple", "dict", "array", "strided"],
)
def test_each_form_of_input_gives_the_same_count(form, report):
    assert counts(decayed(), form(image())).summary.subnormal_ops == report.summary.subnormal_ops


def test_files_and_shapes_are_inputs_too(tmp_path, report):
    np.savez(tmp_path / "in.npz", image=image().numpy(), gain=np.float32(2))
    from_file = counts(decayed(), tmp_path / "in.npz")
    assert from_file.summary.subnormal_ops == report.summary.subnormal_ops
    assert list(from_file.inputs.shapes) == ["image", "gain"]
    assert counts(decayed(), shape=(1, 3, 8, 8)).inputs.synthetic


def test_the_worst_of_several_examples_is_shown():
    inputs = counts(decayed(), [image(8), image(20), image(8, seed=1)]).inputs
    assert (inputs.shown, inputs.shapes, inputs.synthetic) == ("example 2", {"image": [1, 3, 20, 20]}, False)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(30, 16), nn.LSTM(16, 16), nn.Linear(16, 30)
        self.mix = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.out.weight = self.embed.weight
        self.register_buffer("scale", torch.ones(16), persistent=False)

    def forward(self, tokens, state=None):
        x, state = self.lstm(self.embed(tokens), state)
        return self.out(self.mix(x) * self.scale), state


@pytest.mark.parametrize("tensor", ["embed.weight", "lstm.weight_hh_l0", "mix.linear1.weight", "scale"])
def test_tied_recurrent_attention_and_unsaved_tensors(tensor):
    torch.manual_seed(0)
    module = Language()
    dict((*module.named_parameters(), *module.named_buffers()))[tensor].data[:2] = 1e-39
    example = torch.arange(2, 8).view(6, 1), (torch.ones(1, 1, 16), torch.ones(1, 1, 16))
    assert [cause.tensor for cause in counts(module, example).causes] == [tensor]
    assert [change.tensor for change in clean(module, example).changes] == [tensor]
    assert module.out.weight is module.embed.weight


def test_a_module_that_starts_with_an_embedding_gets_synthetic_tokens():
    assert counts(Language(), shape=(5, 1)).summary.subnormal_ops == 0


def test_compile_and_data_parallel_wrappers_are_removed():
    assert counts(nn.DataParallel(decayed()), image()).causes[0].tensor == GAMMA


def test_a_layer_that_the_trace_loses_is_cleaned_by_runs():
    class Detour(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.Conv2d(3, 3, 1)

        def forward(self, x):
            return x + torch.from_numpy(self.hidden(x).numpy())

    skip_without_traps()
    (module := Detour()).hidden.weight.data[0] = 1e-40
    report = clean(module, image())
    assert [change.tensor for change in report.changes] == ["hidden.weight"]
    assert report.summary.subnormal_ops_before > 0 == report.summary.subnormal_ops_after


@pytest.mark.parametrize(
    ("build", "inputs", "message"),
    [
        (healthy, torch.zeros(1, 5, 8, 8), r"can't run on the example \(image: float32\[1, 5, 8, 8\]\)"),
        (healthy, None, "--shape"),
        (healthy, 3, r"can't run on the example \(no tensor\)"),
        (healthy, [(image(), 1.0), (image(), 2.0)], "arguments that aren't tensors"),
        (lambda: healthy().to("meta"), image(), r"no values in stem\.weight"),
        (lambda: Apply(lambda x: x.sum().item()), image(), "no tensor|can't be captured"),
    ],
)
def test_what_cannot_be_cleaned_gets_one_plain_message(build, inputs, message, capfd):
    with pytest.raises(LayerlagError, match=message) as caught:
        clean(build(), inputs)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr().out == ""


def test_clean_changes_only_the_dead_values_in_place():
    module, expected = decayed(), decayed(gamma=0.0)
    gamma = module.blocks[1].bn.weight
    report = clean(module, image())
    assert [(change.tensor, change.values) for change in report.changes] == [(GAMMA, len(DECAYED))]
    assert (report.output, report.summary.subnormal_ops_after, report.summary.bit_identical) == (
        None,
        0,
        True,
    )
    assert bits(module.state_dict()) == bits(expected.state_dict())
    assert module.blocks[1].bn.weight is gamma
    assert clean(module, image()).changes == []


def test_cleaning_inside_a_check_is_not_held_against_the_cleaned_module():
    module = decayed().eval()
    with no_subnormals():
        clean(module, image())
        module(image())


def test_a_failed_check_changes_nothing(tmp_path):
    module = decayed()
    with pytest.raises(LayerlagError, match="was not cleaned"):
        clean(module, image(), threshold=0.05)
    with pytest.raises(LayerlagError, match="was not cleaned"):
        clean(module, tmp_path / "out.pt", image(), threshold=0.05)
    assert bits(module.state_dict()) == bits(decayed().state_dict())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "load"), [("out.pt", torch.load), ("out.safetensors", safetensors.torch.load_file)]
)
def test_with_an_output_it_writes_a_state_dict_and_leaves_the_module(tmp_path, name, load):
    module = decayed()
    clean(module, inputs=image(), output=tmp_path / name)
    assert bits(load(tmp_path / name)) == bits(decayed(gamma=0.0).state_dict())
    assert census(module.blocks[1].bn.weight).subnormal == len(DECAYED)
    with pytest.raises(LayerlagError, match="exists"):
        clean(module, inputs=image(), output=tmp_path / name)


@pytest.mark.parametrize(
    "layer",
    [nn.RMSNorm([7, 9]), nn.AdaptiveAvgPool2d((4, None)), nn.AdaptiveMaxPool2d(5), Apply(lambda x: x.mT)],
    ids=["rms", "average", "max", "mT"],
)
def test_substitutes_give_the_graph_torchs_own_outputs(layer):
    from onnx.reference import ReferenceEvaluator

    from layerlag.diagnose.engines.module_opening import ModuleRequest, open_module
    from layerlag.diagnose.model.graph import to_onnx

    x = image(9)[:, :, :7].contiguous()
    with open_module(nn.Sequential(layer), ModuleRequest(inputs=x)) as opened:
        model = to_onnx(opened.source.open().network.lower({"input": x.shape}))
    (output,) = ReferenceEvaluator(model).run(None, {"input": x.numpy()})
    np.testing.assert_allclose(output, layer(x).detach().numpy(), rtol=1e-5, atol=1e-6)


class FilterBank(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters, self.seen = torch.ones(16, 16), torch.zeros(1)
        self.filters[::2] = 1e-39

    def forward(self, x):
        self.seen += 1
        self.last = x @ self.filters
        return self.last


def test_an_unregistered_tensor_is_a_cause_that_only_cleaning_in_place_removes(tmp_path):
    module, example = nn.Sequential(FilterBank()), torch.ones(4, 16)
    module(example)
    assert [(cause.tensor, cause.kind) for cause in counts(module, example).causes] == [
        ("0.filters", "weight")
    ]
    with pytest.raises(LayerlagError, match=r"0\.filters needs cleaning"):
        clean(module, tmp_path / "clean.pt", example)
    clean(module, example)
    assert (census(module[0].filters).subnormal, module[0].seen, module.state_dict()) == (0, 1, {})


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (Apply(lambda x: (x @ x, x * 2)[1]), image()),
        (Apply(lambda x: torch.fft.rfft(x).abs()), image()),
        (Apply(lambda x: torch.from_numpy(x.numpy() * 2)), image()),
        (healthy().bfloat16(), image().bfloat16()),
    ],
)
def test_a_module_with_no_whole_export_is_checked_by_runs(module, x):
    skip_without_traps()
    summary = clean(module, x).summary
    assert (summary.engine, summary.bit_identical) == ("torch", True)


def test_work_that_is_repeated_is_counted_each_time():
    layers = counts(Apply(lambda x: x @ x + x @ x), torch.full((16, 16), 1e-21)).layers
    first, second = (layer.subnormal_ops for layer in layers if layer.op == "matmul")
    assert first == second >= 16 * 16


def test_a_named_tuple_is_one_argument_unless_forward_takes_its_fields(report):
    Batch, Arguments = namedtuple("Batch", "pixels label"), namedtuple("Arguments", "x")

    class OnBatch(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = decayed()

        def forward(self, batch):
            return self.net(batch.pixels)

    for module, example in ((OnBatch(), Batch(image(), 3)), (decayed(), Arguments(image()))):
        assert counts(module, example).summary.subnormal_ops == report.summary.subnormal_ops > 0


@pytest.mark.parametrize("wrap", [False, True])
def test_a_packed_sequence_is_checked_by_runs(wrap):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(8, 16)

        def forward(self, packed):
            return self.rnn(packed)[1][0]

    packed = nn.utils.rnn.pack_sequence([torch.ones(5, 8), torch.ones(3, 8)])
    skip_without_traps()
    assert clean(Encoder(), (packed,) if wrap else packed).summary.engine == "torch"


def test_a_module_with_a_sparse_buffer_is_diagnosed():
    class Propagate(torch.nn.Linear):
        def forward(self, x):
            return self.neighbours @ super().forward(x)

    module = Propagate(8, 8).eval()
    module.register_buffer("neighbours", torch.eye(4).to_sparse())
    assert diagnose(module, torch.ones(4, 8)).summary.subnormal_ops == 0
