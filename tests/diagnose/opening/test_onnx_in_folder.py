"""A folder's ONNX model, fed by the folder's tokenizer."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from layerlag.diagnose import LayerlagError, clean
from layerlag.diagnose.diagnosis.dispatch import diagnose_model
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.opening import open_source

from support.extras import require
from support.penalty import skip_without_traps

require("hf")
from support import model_folders as folders  # noqa: E402

# Every step multiplies its whole cache, so the count grows by one token's worth.
DECODER = """
<ir_version: 8, opset_import: ["": 17]>
decoder (int64[B, T] input_ids, int64[B, L] attention_mask, float[B, P, 32] past)
    => (float[B, L, 15] logits, float[B, L, 32] present) {
  embedded = Gather(table, input_ids)
  present = Concat<axis = 1>(past, embedded)
  hidden = MatMul(present, decayed)
  mixed = Add(hidden, present)
  logits = MatMul(mixed, head)
}"""


def with_export(folder):
    model, random = (
        onnx.parser.parse_model(DECODER.replace("past", "past_key_values")),
        np.random.default_rng(0),
    )
    shapes = {"table": (15, 32), "decayed": (32, 32), "head": (32, 15)}
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights["decayed"][::4] = 1e-39
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    model.graph.input[2].name = model.graph.node[1].input[0] = "past_key_values.0.key"
    model.graph.output[1].name = model.graph.node[1].output[0] = "present.0.key"
    model.graph.node[2].input[0] = model.graph.node[3].input[1] = "present.0.key"
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    return folder


def test_torch_is_the_default_and_the_export_is_taken_when_it_is_meant(make):
    folder = with_export(make(folders.gpt2))

    def chosen(path, **options):
        with open_source(path, None, None, Options(text=["the fox"], **options)) as opened:
            assert opened.options.inputs.samples[0].feeds["input_ids"].tolist() == [[3, 6]]
            return opened.source.open().checkpoint.format

    assert chosen(folder) == "safetensors"
    assert chosen(folder, deploy="onnxruntime") == chosen(folder / "onnx/model.onnx") == "onnx"
    (folder / "model.safetensors").unlink()
    assert chosen(folder) == "onnx"
    for name in ("encoder", "decoder"):
        (folder / f"onnx/{name}.onnx").hardlink_to(folder / "onnx/model.onnx")
    (folder / "onnx/model.onnx").unlink()
    with pytest.raises(LayerlagError, match=r"several ONNX models: onnx/decoder\.onnx, onnx/encoder\.onnx"):
        chosen(folder)


def test_generation_feeds_the_cache_back(make):
    skip_without_traps()
    options = Options(text=["the fox"], generate=3, deploy="onnxruntime", exact=True)
    report = diagnose_model(with_export(make(folders.gpt2)), None, options)
    each = report.steps[0].subnormal_ops // 2
    assert each and [step.subnormal_ops for step in report.steps] == [2 * each, 3 * each, 4 * each, 5 * each]
    assert report.causes[0].tensor == "decayed"
    assert report.summary.tokens_per_second == pytest.approx(3 / sum(s.seconds for s in report.steps[1:]))


def test_the_cleaned_folder_keeps_the_name_of_its_external_data(make):
    folder = with_export(make(folders.gpt2))
    report = clean(folder, "new", text="the fox", deploy="onnxruntime")
    before, after = folders.digests(folder), folders.digests(Path("new"))
    assert [name for name in before | after if before[name] != after[name]] == ["onnx/model.onnx_data"]
    assert "model.safetensors" in report.notes[0] and report.summary.subnormal_ops_after == 0
    ids, past = np.array([[9, 4]]), np.zeros((1, 0, 32), np.float32)
    feeds = {"input_ids": ids, "attention_mask": ids, "past_key_values.0.key": past}
    sessions = (onnxruntime.InferenceSession(f"{path}/onnx/model.onnx") for path in (folder, "new"))
    np.testing.assert_array_equal(*(session.run(["logits"], feeds)[0] for session in sessions))


@pytest.mark.parametrize("encoded", ["encoder_hidden_states", "past_key_values.0.encoder.key"])
def test_the_decoder_of_an_encoder_decoder_gets_values_for_its_encoders_results(make, encoded):
    folder = make(folders.gpt2)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        decoder (int64[B, T] input_ids, int64[B, S] encoder_attention_mask, float[B, S, 4] encoded)
            => (float[B, S, 4] logits) { logits = Relu(encoded) }""")
    model.graph.input[2].name = model.graph.node[0].input[0] = encoded
    onnx.save(model, folder / "decoder.onnx")
    with open_source(folder / "decoder.onnx", None, None, Options(text=["the fox", "dog"])) as opened:
        feeds, notes = opened.options.inputs.samples[0].feeds, opened.options.inputs.notes
    assert feeds[encoded].any() and feeds["encoder_attention_mask"].all()
    assert feeds[encoded].shape == (2, feeds["encoder_attention_mask"].shape[1], 4)
    assert any("encoder's output" in note for note in notes)


def test_an_encoder_decoder_in_one_file_gets_its_start_token(make):
    folder = make(folders.gpt2)
    (folder / "generation_config.json").write_text('{"bos_token_id": 1, "decoder_start_token_id": 7}')
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        both (int64[B, S] input_ids, int64[B, T] decoder_input_ids) => (int64[B, T] y) {
            y = Neg(decoder_input_ids)
        }""")
    onnx.save(model, folder / "both.onnx")
    with open_source(folder / "both.onnx", None, None, Options(text=["the fox", "dog"])) as opened:
        assert opened.options.inputs.samples[0].feeds["decoder_input_ids"].tolist() == [[7], [7]]
