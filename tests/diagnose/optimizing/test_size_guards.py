"""The export of a torch module gives the module's outputs on every input that it accepts."""

import warnings

import numpy as np
import onnx
import pytest

from layerlag.diagnose import LayerlagError, diagnose, optimize

from support.extras import require
from support.priced import lengths, price, run

require("torch")

import torch  # noqa: E402

from support.torch_models import Apply  # noqa: E402

LLAMA = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
WEIGHT = torch.linspace(1, 2, 4)


@pytest.fixture(autouse=True)
def any_export_is_faster(monkeypatch):
    price(monkeypatch, rewrites={})


def signal(length=12, batch=1):
    return {"x": torch.randn(batch, length, 4, generator=torch.Generator().manual_seed(length))}


def tokens(length=12, batch=1):
    ids = torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def accepts(report, module, inputs):
    """Whether the written file runs on these inputs. If it does, it must give the module's first output."""
    try:
        found = run(report.output, {name: x.numpy() for name, x in inputs.items()})[0]
    except Exception as error:
        assert "does_not_hold_for_this_input_size" in str(error) or "invalid dimensions" in str(error)
        return False
    expected = module(**inputs)
    expected = expected if torch.is_tensor(expected) else expected[0]
    np.testing.assert_allclose(found, expected.detach().numpy(), atol=1e-4)
    return True


def early_exit(x):
    if x.abs().max() > 1e30:
        return x
    return x * 2


def caught_error(x):
    try:
        assert x.abs().max() < 1e30
    except AssertionError:
        return x
    return x * 2


def checked_and_used(x):
    largest = x.max().item()
    assert largest < 1e30
    return x / largest


def written_through_a_view(x):
    kept = torch.zeros(2)
    kept[0] = x.sum()
    return x * kept.tolist()[0]


@pytest.mark.parametrize(
    "function",
    [
        early_exit,
        caught_error,
        checked_and_used,
        written_through_a_view,
        lambda x: x * x.sum((0, 1)).tolist()[0],
        lambda x: x + torch.from_numpy(np.tanh(x.numpy())),
        lambda x: x + torch.tensor([x.mean()]),
        lambda x: x + torch.Tensor([x.mean()]),
        lambda x: x * len(x[x > 0]),
        lambda x: x + sum(x[x > 1]),
        lambda x: x if torch.equal(x, -x) else x * 2,
        lambda x: torch.nn.functional.pad(x, (1, 1), value=x.min()),
    ],
)
def test_a_python_value_that_depends_on_the_data_is_refused_with_its_line(tmp_path, function):
    first = function.__code__.co_firstlineno
    lines = "|".join(map(str, {line for *_, line in function.__code__.co_lines() if line} | {first}))
    with pytest.raises(LayerlagError, match=rf"input's data, at \S*test_size_guards.py:({lines}) "):
        optimize(Apply(function), tmp_path / "out.onnx", signal())
    assert not [*tmp_path.iterdir()]


def test_such_a_module_still_has_a_graph_for_analysis():
    assert diagnose(Apply(early_exit), signal(), deploy="onnxruntime").layers


def only_checks(x):
    assert len(x) > 0 and x.max().item() < 1e30
    is_finite = bool(x.isfinite().all())
    if not is_finite or torch.allclose(x, x + 1e30):
        raise ValueError(f"bad input: {x.max().item()}")
    if (x.abs() > 1e30).any():
        warnings.warn("a huge input", stacklevel=1)
    return x * 2


@pytest.mark.parametrize(
    "function",
    [
        only_checks,
        lambda x: x * WEIGHT * WEIGHT.max().item() if WEIGHT.sum() > 0 else x,
        lambda x: x * WEIGHT / int(x.shape[-1]),
        lambda x: x.data * WEIGHT,
        lambda x: x * 2 if (x * x[x > 0].sum()).shape[1] > 1 and WEIGHT is None else x * 3,
        lambda x: x * 2 if x.shape[1] > 1 and WEIGHT is None else x * 3,
    ],
)
def test_harmless_conversions_leave_every_size_open(tmp_path, function):
    report = optimize(module := Apply(function), tmp_path / "out.onnx", signal())
    assert all(accepts(report, module, signal(*size)) for size in ((1, 1), (5, 3), (900, 1)))
    assert "Abs" not in [node.op_type for node in onnx.load(report.output).graph.node]


def padded_to_eight(x):
    return torch.nn.functional.pad(x, (0, 0, 0, 8 - x.shape[1] % 8)) if x.shape[1] % 8 else x * 1


def two_flags(x):
    is_long, is_batched = bool(x.shape[1] > 20), bool(x.shape[0] > 1)
    return x * 2 if is_long and is_batched else x * 3


@pytest.mark.parametrize(
    ("function", "taken", "refused", "note"),
    [
        (lambda x: x[:, -700:] * 2 if x.shape[1] > 700 else x * 3, [1, 700], [701, 5000], "above 700"),
        (lambda x: x * 2 if 5 <= x.shape[1] < 300 else x * 3, [5, 299], [4, 300], "below 5 or above 299"),
        (lambda x: x > 0 if x.shape[1] < 300 else x < 0, [299], [300], "above 299"),
        (lambda x: x * 2 if x.shape[1] == 777 else x * 3, [776, 778], [777], "reads sizes"),
        (padded_to_eight, [9, 15, 17], [8, 16], "some lengths"),
        (lambda x: x * (int(x.shape[1]) // 500 + 1), [12], [11, 600], "fixed at 12"),
        (lambda x: sum(x[:, step] for step in range(x.shape[1])), [12], [11, 13], "fixed at 12"),
        (lambda x: x * torch.tensor([x.shape[1] // 500 + 1]), [1, 499], [500], "above 499"),
        (lambda x: x * torch.LongTensor([x.shape[1] // 500 + 1]), [1, 499], [500], "above 499"),
        (lambda x: x * (torch.arange(x.shape[1]) // 500 + 1).tolist()[-1], [12], [600], "fixed at 12"),
    ],
)
def test_the_file_refuses_the_lengths_that_the_code_treats_otherwise(
    tmp_path, function, taken, refused, note
):
    report = optimize(module := Apply(function), tmp_path / "out.onnx", signal())
    assert [n for n in (*taken, *refused) if accepts(report, module, signal(n, batch=2))] == taken
    assert any(note in each and "test_size_guards.py" in each for each in report.notes)


def test_len_fixes_the_batch_only(tmp_path):
    report = optimize(Apply(lambda x: x.view(len(x), -1) * 2), tmp_path / "out.onnx", signal())
    assert lengths(onnx.load(report.output).graph.input[0]) == [1, "x_1", "x_2"]


def test_two_branches_that_matter_only_together_stay_guarded(tmp_path):
    report = optimize(module := Apply(two_flags), tmp_path / "out.onnx", signal())
    assert not accepts(report, module, signal(30, batch=2))


def test_openvino_keeps_the_guard(tmp_path):
    require("openvino")
    import openvino

    report = optimize(Apply(lambda x: x * 2 if x.shape[1] < 300 else x), tmp_path / "out.onnx", signal())
    request = openvino.compile_model(report.output, "CPU").create_infer_request()
    assert request.infer(signal(299)["x"].numpy())[0].shape == (1, 299, 4)
    with pytest.raises(RuntimeError):
        request.start_async(signal(300)["x"].numpy())  # infer() would hide the error on one thread
        request.wait()


@pytest.mark.parametrize(("rope_type", "longest"), [("default", 400), ("dynamic", 128)])
def test_a_llama_takes_every_length_until_it_rescales_its_positions(tmp_path, rope_type, longest):
    require("transformers")
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": rope_type, "rope_theta": 1e4} | ({"factor": 4.0} if rope_type == "dynamic" else {})
    module = LlamaForCausalLM(LlamaConfig(**LLAMA, max_position_embeddings=128, rope_parameters=rope)).eval()
    report = optimize(module, tmp_path / "out.onnx", tokens())
    tried = [1, 2, 127, 128, 129, 400]
    assert [n for n in tried if accepts(report, module, tokens(n, 2))] == [n for n in tried if n <= longest]
    assert any("above 128" in note for note in report.notes) == (rope_type == "dynamic")


def refuses_long_inputs(x):
    if x.shape[1] > 2048:
        raise ValueError("too long")
    return x * 2


def falls_back(x):
    try:
        return refuses_long_inputs(x)
    except ValueError:
        return x


@pytest.mark.parametrize("function", [falls_back, lambda x: x * {8000: 0.5}.get(x.shape[1], 2.0)])
def test_a_length_that_picks_a_fallback_or_a_table_entry_is_refused(tmp_path, function):
    report = optimize(module := Apply(function), tmp_path / "out.onnx", signal())
    assert accepts(report, module, signal(batch=2)) and not accepts(report, module, signal(8000))


def test_a_state_that_only_a_larger_input_changes_is_refused(tmp_path):
    def control_gain(x):
        module.peak = torch.maximum(module.peak, x.abs().max())
        return x / module.peak

    (module := Apply(control_gain)).register_buffer("peak", torch.tensor(0.0))
    with pytest.raises(LayerlagError, match="keeps no state"):
        optimize(module, tmp_path / "out.onnx", signal())
