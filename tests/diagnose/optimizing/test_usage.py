"""The printed lines that run a folder's ONNX model."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from layerlag.diagnose.formats.hub import model_folder
from layerlag.diagnose.optimizing.usage import usage_lines

from support.extras import require

require("hf")
import torch  # noqa: E402
import transformers  # noqa: E402

from support import model_folders as folders  # noqa: E402

TEXTS = ["the quick brown fox", "and then it runs over the lazy dog", "dog"]
TABLE = np.random.default_rng(0).normal(size=(len(folders.WORDS), 4)).astype(np.float32)


def lines_for(folder, outputs, engine="onnxruntime", side="right", **config):
    """Saves a model whose nth output is n times each token's row of TABLE, and returns its lines."""
    transformers.BertConfig(**config).save_pretrained(folder)
    folders.tokenizer().save_pretrained(folder)
    folders.edit_config(folder, "tokenizer_config.json", padding_side=side)
    graph = helper.make_graph(
        [helper.make_node("Gather", [f"table_{name}", "input_ids"], [name]) for name in outputs],
        "model",
        [helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["batch", "tokens"])],
        [helper.make_tensor_value_info(name, 1, ["batch", "tokens", 4]) for name in outputs],
        [numpy_helper.from_array(n * TABLE, f"table_{name}") for n, name in enumerate(outputs, 1)],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "model.onnx")
    return usage_lines(model_folder(folder), folder / "model.onnx", engine, {})


def save_stages(folder, stages):
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, stage in enumerate(stages, 1):
        (path := folder / f"{index}_{type(stage).__name__}").mkdir()
        stage.save(str(path))
        entries.append({"path": path.name, "type": f"{type(stage).__module__}.{type(stage).__name__}"})
    (folder / "modules.json").write_text(json.dumps(entries))


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_lines_run_the_stages_that_a_sentence_models_file_lacks(tmp_path, side):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    plain = Dense(8, 5, bias=False, activation_function=torch.nn.Identity())
    stages = [Pooling(4, Pooling.POOLING_MODES), Dense(24, 8), plain, Normalize()]
    save_stages(tmp_path, stages)
    lines = lines_for(tmp_path, ["last_hidden_state"], side=side)
    exec(lines.replace('["Your text"]', repr(TEXTS)), made := {})
    features = {name: torch.from_numpy(x) for name, x in made["inputs"].items()}
    features["token_embeddings"] = torch.from_numpy(TABLE)[features["input_ids"]]
    expected = torch.nn.Sequential(*stages)(features)["sentence_embedding"].detach()
    np.testing.assert_allclose(made["output"], expected, atol=1e-5)


def test_the_lines_follow_older_settings_and_name_a_stage_that_they_leave_out(tmp_path):
    from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling

    save_stages(tmp_path, [Pooling(4), LayerNorm(4)])
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (tmp_path / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    lines = lines_for(tmp_path, ["last_hidden_state"])
    exec(lines.replace("Your text", "FOX runs"), made := {})
    np.testing.assert_array_equal(made["output"], TABLE[[folders.WORDS.index("fox")]])
    assert 'lacks the stage "2_LayerNorm"' in lines


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "opencv"])
def test_the_lines_for_question_answering_give_a_pair_of_texts_and_return_both_outputs(tmp_path, engine):
    require(engine)
    names = ["start_logits", "end_logits", "present.0.key"]
    lines = lines_for(tmp_path, names, engine, architectures=["BertForQuestionAnswering"])
    exec(lines.replace("Your question", "the fox").replace("Your passage", "lazy dog"), made := {})
    rows = TABLE[None, [folders.WORDS.index(word) for word in ("the", "fox", "lazy", "dog")]]
    assert made["outputs"].keys() == {"start_logits", "end_logits"}
    np.testing.assert_allclose([made["outputs"][name] for name in names[:2]], [rows, 2 * rows])


@pytest.mark.parametrize("pooling", ['{"pooling_mode": 3}', "[1]"])
def test_malformed_settings_never_become_code(tmp_path, pooling):
    from sentence_transformers.sentence_transformer.modules import Pooling

    save_stages(tmp_path, [Pooling(4)])
    (tmp_path / "1_Pooling/config.json").write_text(pooling)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": "1 / 0"}')
    exec(lines := lines_for(tmp_path, ["last_hidden_state"]), {})
    assert 'lacks the stage "1_Pooling"' in lines


def lines_for_inputs(folder, signature, sample):
    """Saves a model with the inputs in `signature`, which returns the last of them, and returns its lines."""
    kind, last = signature.split()[-2:]
    graph = f"model ({signature}) => ({kind} y) {{ y = Identity({last}) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), folder / "m.onnx")
    return usage_lines(model_folder(folder), folder / "m.onnx", "onnxruntime", sample)


def test_each_text_is_numbered_from_zero_if_it_is_padded_on_the_left(tmp_path):
    lines_for(tmp_path, ["logits"], side="left")
    lines = lines_for_inputs(tmp_path, "int64[B,T] input_ids, int64[B,T] position_ids", {})
    exec(lines.replace('["Your text"]', '["the quick brown fox", "lazy dog"]'), made := {})
    assert made["output"].tolist() == [[0, 1, 2, 3], [0, 0, 0, 1]]


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_spectrograms_bins_are_not_taken_for_the_length_of_the_recording(tmp_path):
    for part in transformers.ASTConfig(), transformers.ASTFeatureExtractor():
        part.save_pretrained(tmp_path)
    sample = {"input_values": np.zeros((1, 1024, 128), np.float32)}
    exec(lines_for_inputs(tmp_path, "float[B,1024,128] input_values", sample), made := {})
    assert made["output"].shape == (1, 1024, 128)


def test_a_question_about_an_image_gets_no_passage(tmp_path):
    transformers.ViltConfig(architectures=["ViltForQuestionAnswering"]).save_pretrained(tmp_path)
    transformers.ViltProcessor(transformers.ViltImageProcessor(), folders.tokenizer()).save_pretrained(
        tmp_path
    )
    lines = lines_for_inputs(tmp_path, "int64[B,T] input_ids, float[B,3,H,W] pixel_values", {})
    assert "images=[image]" in lines and "text_pair" not in lines
