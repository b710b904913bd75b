"""`optimize` on a model folder, with a folder as its output."""

import numpy as np
import onnx
import pytest

from layerlag.diagnose import LayerlagError, optimize
from layerlag.diagnose.render.terminal import render_text

from support.extras import require
from support.priced import lengths, operators, price, run

require("hf")
import torch  # noqa: E402
import transformers  # noqa: E402
from tokenizers.processors import TemplateProcessing  # noqa: E402

from support import model_folders as folders  # noqa: E402

TEXTS = ["the quick brown fox", "and then it runs over the lazy dog", "dog"]
ONE_LAYER_EACH = {"d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}


@pytest.fixture(autouse=True)
def torch_is_faster(monkeypatch):
    price(monkeypatch, module=1, rewrites={})


def run_printed_lines(report, *change):
    """Runs the code as the terminal shows it, or with one text replaced, and returns its variables."""
    text = render_text(report, 40)
    start = text.index(report.usage.partition("\n")[0])
    exec(text[start : text.index("\n\n", start)].replace(*change or ("", "")), variables := {})
    return variables


def declared(file):
    graph = onnx.load(file).graph
    return {value.name: lengths(value) for value in (*graph.input, *graph.output)}


def test_a_sentence_model_keeps_its_pooling_and_leaves_the_transformers_weights_behind(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder, out = folders.sentences(tmp_path / "model"), tmp_path / 'a "new" one'
    before = folders.digests(folder)
    report = optimize(folder, out)
    assert report.summary.speedup < 1 and folders.digests(folder) == before
    written = folders.digests(out)
    assert written.pop("onnx/model.onnx") and before.pop("model.safetensors") and written == before
    assert declared(out / "onnx/model.onnx") == {
        "input_ids": ["batch_size", "sequence_length"],
        "attention_mask": ["batch_size", "sequence_length"],
        "last_hidden_state": ["batch_size", "sequence_length", 32],
        "sentence_embedding": ["batch_size", 64],
    }
    original, made = SentenceTransformer(str(folder)), run_printed_lines(report)
    np.testing.assert_allclose(made["output"], original.encode(["Your text"]), atol=1e-5)
    batch = dict(made["preprocess"](TEXTS, padding=True, return_tensors="np"))
    np.testing.assert_allclose(run(out / "onnx/model.onnx", batch)[1], original.encode(TEXTS), atol=1e-5)

    # Each dense layer reads its weights directly, which is what onnxruntime's quantiser looks for.
    model = onnx.load(out / "onnx/model.onnx")
    weights = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2}
    dense = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    assert sum(node.input[1] in weights for node in dense) == 2 * 6 + 1
    assert operators(model).count("Transpose") == 2 * 4 and "IsNaN" not in operators(model)
    assert {entry.key: entry.value for entry in model.metadata_props} == {"layerlag.engine": "onnxruntime"}

    # The result is itself a model folder. As it has no torch weights, its ONNX model is optimized.
    assert optimize(out, tmp_path / "again").output is None and not (tmp_path / "again").exists()


def test_a_language_model_in_bfloat16_takes_any_length_and_padding_on_the_left(tmp_path):
    config = transformers.LlamaConfig(**folders.SIZES, **folders.TOKENS, num_key_value_heads=1)
    kind, tokenizer = transformers.LlamaForCausalLM, folders.tokenizer()
    folder = folders.saved(tmp_path / "model", kind, config, tokenizer, dtype=torch.bfloat16)
    report = optimize(folder, tmp_path / "out", {"input_ids": np.array([[3]])})
    assert any("no key-value cache" in note for note in report.notes)
    assert run_printed_lines(report)["output"].shape == (1, 2, len(folders.WORDS))
    batch = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    expected = kind.from_pretrained(folder, dtype=torch.float32)(**batch).logits.detach()
    (found,) = run(tmp_path / "out/onnx/model.onnx", {name: x.numpy() for name, x in batch.items()})
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_language_model_with_absolute_positions_takes_them_as_an_input(tmp_path):
    folder = folders.gpt2(tmp_path / "model")
    made = run_printed_lines(optimize(folder, tmp_path / "out"))
    batch = dict(made["preprocess"](TEXTS, padding=True, padding_side="left", return_tensors="np"))
    batch["position_ids"] = np.maximum(batch["attention_mask"].cumsum(1) - 1, 0)
    module = transformers.GPT2LMHeadModel.from_pretrained(folder)
    alone = [module(**made["preprocess"](text, return_tensors="pt")).logits[0, -1].detach() for text in TEXTS]
    np.testing.assert_allclose(made["session"].run(None, batch)[0][:, -1], torch.stack(alone), atol=1e-5)


def test_the_decoder_of_a_speech_model_takes_more_than_its_first_token(tmp_path):
    report = optimize(folders.whisper(tmp_path / "model"), tmp_path / "out")
    axes = declared(tmp_path / "out/onnx/model.onnx")["decoder_input_ids"]
    assert axes == ["batch_size", "decoder_sequence_length"]
    batch = run_printed_lines(report, "preprocess(audio,", "preprocess([audio, audio],")
    assert batch["output"].shape == (2, 1, len(folders.WORDS))


def test_a_classifier_that_needs_one_end_token_in_each_text_takes_a_batch(tmp_path):
    tokenizer, kind = folders.tokenizer(), transformers.BartForSequenceClassification
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A [END]", None, [("[END]", 2)])
    config = transformers.BartConfig(**ONE_LAYER_EACH, **folders.TOKENS, max_position_embeddings=32)
    folder = folders.saved(tmp_path / "model", kind, config, tokenizer)
    made = run_printed_lines(optimize(folder, tmp_path / "out"), '["Your text"]', repr(TEXTS))
    expected = kind.from_pretrained(folder)(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(made["output"], expected.detach(), atol=1e-6)


def test_a_detector_that_caches_its_position_embeddings_takes_images_of_any_size(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    config = transformers.DetrConfig(**ONE_LAYER_EACH, num_queries=3, backbone_config=backbone)
    kind = transformers.DetrForObjectDetection
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 24, "longest_edge": 48})
    folder, two = folders.saved(tmp_path / "model", kind, config, processor), "[image, image.resize((9, 16))]"
    made = run_printed_lines(optimize(folder, tmp_path / "out"), "[image]", two)
    assert declared(tmp_path / "out/onnx/model.onnx")["pixel_mask"] == ["batch_size", "height", "width"]
    assert not made["feeds"]["pixel_mask"].all()
    expected = kind.from_pretrained(folder)(**{name: torch.tensor(x) for name, x in made["feeds"].items()})
    for name in ("logits", "pred_boxes"):
        np.testing.assert_allclose(made["outputs"][name], expected[name].detach(), atol=1e-5)


def test_outputs_that_share_a_key_are_named_after_their_outer_keys(tmp_path, monkeypatch):
    class Towers(torch.nn.Module):
        def forward(self, x):
            return {"text": {"pooled": x + 1}, "image": {"pooled": x * 2, "logits": -x}}

    price(monkeypatch, module=100, rewrites={})
    optimize(Towers(), tmp_path / "out.onnx", torch.ones(2))
    assert [*declared(tmp_path / "out.onnx")] == ["x", "text.pooled", "image.pooled", "logits"]


def test_a_timm_model_gets_the_loaders_names_and_replaces_only_an_earlier_result(tmp_path):
    folder, out = folders.timm_net(tmp_path / "model"), tmp_path / "out"
    for taken, reason in ((folder, "own folder"), (folders.timm_net(out), "model.safetensors")):
        before = folders.digests(taken)
        with pytest.raises(LayerlagError, match=reason):
            optimize(folder, taken, force=True)
        assert folders.digests(taken) == before
    (out / "onnx").mkdir()
    (out / "model.safetensors").rename(out / "onnx/model.onnx")
    with pytest.raises(LayerlagError, match="--force"):
        optimize(folder, out)
    assert run_printed_lines(optimize(folder, out, force=True))["output"].shape == (1, 1000)
    assert declared(out / "onnx/model.onnx") == {
        "pixel_values": ["batch_size", 3, "height", "width"],
        "logits": ["batch_size", 1000],
    }
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]
