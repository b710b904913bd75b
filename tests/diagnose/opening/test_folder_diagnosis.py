"""`diagnose` of model folders, against their libraries' own models and preprocessors."""

import numpy as np
import pytest
from PIL import Image

from layerlag.diagnose import LayerlagError, assert_fast, compare
from layerlag.diagnose.diagnosis.dispatch import diagnose_model
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.opening import open_source
from layerlag.diagnose.render.content.evidence import step_time_facts
from layerlag.probes import count_subnormal_ops

from support.extras import require
from support.penalty import skip_without_traps

require("hf")
import torch  # noqa: E402
import transformers  # noqa: E402

from support import model_folders as folders  # noqa: E402

TEXTS = ["the quick brown fox", "dog"]
DENSE = "encoder.layer.1.intermediate.dense.weight"


def counted(folder, **options):
    skip_without_traps()
    return diagnose_model(folder, None, Options(measure=False, **options))


def feeds(folder, **options):
    with open_source(folder, None, None, Options(**options)) as opened:
        return [sample.feeds for sample in opened.options.inputs.samples]


def test_each_step_of_a_generation_has_the_hardwares_count(make):
    folder = folders.plant(make(folders.gpt2), planted := "transformer.h.1.mlp.c_fc.weight")
    report = counted(folder, text=TEXTS[:1], generate=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens, cache, expected = torch.tensor([[3, 4, 5, 6]]), None, []
    for _ in range(3):
        with torch.no_grad(), count_subnormal_ops() as count:
            result = model(tokens, past_key_values=cache)
        tokens, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
        expected.append(count.total)
    assert [(step.step, step.subnormal_ops) for step in report.steps] == [*enumerate(expected)]
    assert report.summary.subnormal_ops == sum(expected) > 0
    assert (report.causes[0].tensor, report.causes[0].layers[0]) == (planted, "transformer.h.1.mlp.c_fc")
    assert not any("c_fc#" in layer.name for layer in report.layers)


def test_the_prompt_and_each_token_have_their_own_time(make, monkeypatch):
    """The clock advances by 1 ms for each row of an embedding: one of the tokens and one of the positions."""
    skip_without_traps()
    rows, embedding = [], torch.nn.functional.embedding
    monkeypatch.setattr("layerlag.diagnose.engines.runner.cpu_clock", lambda: lambda: sum(rows) / 1000)
    monkeypatch.setattr(
        torch.nn.functional, "embedding", lambda ids, *rest: rows.append(ids.numel()) or embedding(ids, *rest)
    )
    report = diagnose_model(make(folders.gpt2), None, Options(text=TEXTS[:1], generate=2))
    assert [step.seconds for step in report.steps] == pytest.approx([0.008, 0.002, 0.002])
    assert report.summary.tokens_per_second == pytest.approx(500)
    prompt, token = (fact.line for fact in step_time_facts(report))
    assert prompt.startswith("8.00 ms for the prompt") and token.startswith("2.00 ms for each later token")
    assert token.endswith("500 tokens a second")


def test_a_tensor_goes_by_its_name_in_the_file_and_a_layer_by_its_modules(make):
    folder = make(folders.vit)
    folders.plant(folder, planted := "vit.encoder.layer.1.attention.attention.value.weight")
    report = counted(folder)
    modules = dict(transformers.AutoModelForImageClassification.from_pretrained(folder).named_modules())
    assert report.causes[0].tensor == planted
    assert (modules[report.causes[0].layers[0]].weight[::4] < 1e-38).all()
    assert report.inputs.synthetic and any(note.startswith("No image was given") for note in report.notes)


def test_it_runs_in_the_dtype_of_the_file_whatever_the_config_says(make, tmp_path):
    folder = folders.edit_config(folders.bert(tmp_path / "half", dtype=torch.bfloat16), dtype="float32")
    with open_source(folder, None, None, Options()) as opened:
        assert opened.source.open().checkpoint.tensors[DENSE].dtype.name == "bfloat16"
        assert "ran in bfloat16" in opened.source.notes[0]


def test_texts_and_the_lines_of_a_file_make_a_padded_batch(make, tmp_path):
    skip_without_traps()
    folder = make(folders.gpt2)
    (tmp_path / "lines").write_text(f"{TEXTS[0]}\r\n\n{TEXTS[1]}\n")
    (given,), (read,) = feeds(folder, text=TEXTS), feeds(folder, inputs="lines", generate=1)
    assert given["input_ids"].tolist() == [[3, 4, 5, 6], [10, 2, 2, 2]]
    assert given["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]]
    assert read["attention_mask"].tolist() == [[1, 1, 1, 1], [0, 0, 0, 1]]
    assert feeds(folder, text=["dog " * 100])[0]["input_ids"].shape == (1, 32)


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 44100, 2), ("a.flac", 8000, 1)])
def test_audio_is_resampled_without_changing_its_pitch(make, tmp_path, name, rate, channels):
    folder = make(folders.whisper)
    (given,) = feeds(folder, inputs=folders.tone(tmp_path / name, rate, channels))
    wave = 0.3 * np.sin(2 * np.pi * 440 * np.arange(8000) / 16000)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    expected = extractor(wave, sampling_rate=16000, return_tensors="np")["input_features"]
    np.testing.assert_allclose(given["input_features"][..., 5:45], expected[..., 5:45], atol=0.02)
    assert given["decoder_input_ids"].tolist() == [[1]]


def test_an_image_goes_through_the_models_own_transform(make, tmp_path):
    import timm

    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))
    picture.save(tmp_path / "photo.png")
    folder = make(folders.timm_net)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)
    np.testing.assert_array_equal(feeds(folder, inputs="photo.png")[0]["x"][0], expected)


def test_arrays_still_go_in_by_name(make):
    np.savez("tokens.npz", input_ids=np.array([[3, 4]]), attention_mask=np.array([[1, 0]]))
    (given,) = feeds(make(folders.bert), inputs="tokens.npz")
    assert {name: x.tolist() for name, x in given.items()} == {
        "input_ids": [[3, 4]],
        "attention_mask": [[1, 0]],
    }


def test_compare_and_assert_fast_take_folders(make):
    skip_without_traps()
    slow, fast = (
        folders.plant(make(folders.gpt2, "slow"), "transformer.h.0.mlp.c_fc.weight"),
        make(folders.gpt2),
    )
    with pytest.raises(AssertionError, match=r"cause transformer\.h\.0\.mlp\.c_fc\.weight"):
        assert_fast(slow, text=TEXTS, max_slowdown=1)
    report = compare(slow, fast, text=TEXTS, generate=1)
    assert report.summary.subnormal_ops > report.fast_summary.subnormal_ops == 0


def test_an_unused_pooler_does_not_bar_an_all_clear_on_the_export(make):
    report = assert_fast(make(folders.sentences), text=TEXTS[:1], deploy="onnxruntime")
    assert ("pooler.dense", False) in [(item.layer, item.has_weights) for item in report.skipped]


def test_a_missing_weight_is_refused_only_where_an_output_reads_it(make):
    folder = make(folders.sentences)
    folders.edit_weights(folder, "pooler.dense.weight", dict.pop)
    with open_source(folder, None, None, Options()) as opened:
        assert "pooler.dense.weight" in opened.source.notes[1]
    folders.edit_weights(folder, DENSE, dict.pop)
    with pytest.raises(LayerlagError, match=f"no weights for {DENSE}"):
        feeds(folder)


@pytest.mark.parametrize(
    ("save", "file", "changes"),
    [
        (folders.bert, "config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}),
        (folders.bert, "config.json", {"auto_map": {"AutoModel": "own.OwnModel"}}),
        (folders.bert, "config.json", {"attn_implementation": "someone/kernel"}),
        (folders.sentences, "modules.json", None),
    ],
)
def test_a_folders_code_is_never_run(make, save, file, changes):
    folder = make(save)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    if changes:
        folders.edit_config(folder, file, **changes)
    else:
        (folder / file).write_text('[{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]')
    with pytest.raises(LayerlagError, match=r"never runs a folder's code.*--module"):
        feeds(folder)
    assert not (folder / "ran").exists()


def test_a_pickle_that_needs_code_points_to_module(make):
    folder = make(folders.bert)
    (folder / "model.safetensors").unlink()
    torch.save(torch.nn.Linear(1, 1), folder / "pytorch_model.bin")
    with pytest.raises(LayerlagError, match="--module"):
        feeds(folder)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda f: (f / "config.json").write_text("{"), {}, r"config\.json"),
        (lambda f: (f / "model.safetensors").write_bytes(b""), {}, "empty"),
        (lambda f: (f / "model.safetensors").unlink(), {}, "no weights"),
        (lambda f: folders.edit_config(f, intermediate_size=8), {}, r"config\.json asks for \[8"),
        (lambda f: folders.edit_config(f, architectures=["BertForMaskedLM"]), {}, "no weights for cls"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], {"text": TEXTS}, "no tokenizer"),
        (lambda f: (f / "x.txt").write_text("\n"), {"inputs": "model/x.txt"}, "holds no text"),
        (
            lambda f: folders.tone(f / "x.wav", 8000),
            {"inputs": "model/x.wav"},
            "takes text, and was given audio",
        ),
        (lambda f: None, {"text": [""]}, "is empty"),
        (lambda f: None, {"text": TEXTS, "inputs": "absent.txt"}, r"absent\.txt does not exist"),
        (lambda f: None, {"generate": 2}, "needs a model that generates|can't count here"),
    ],
)
def test_a_bad_folder_or_input_gets_one_plain_message(make, damage, options, message):
    damage(folder := make(folders.bert))
    with pytest.raises(LayerlagError, match=message) as caught:
        counted(folder, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "config"),
    [("model.fp32.safetensors", {}), ("own.safetensors", {"transformers_weights": "own.safetensors"})],
)
def test_weights_under_another_name_are_found(make, name, config):
    folder = make(folders.bert)
    (folder / "model.safetensors").rename(folder / name)
    folders.edit_config(folder, **config)
    with open_source(folder, None, None, Options()) as opened:
        assert opened.source.is_live and opened.folder.weights == [folder / name]


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json"])
def test_a_byte_order_mark_is_named_as_the_cause(make, file):
    path = make(folders.bert) / file
    path.write_text(path.read_text("utf-8"), "utf-8-sig")
    with pytest.raises(LayerlagError, match=f"{file} starts with a byte-order mark"):
        feeds(path.parent)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("model_index.json", '{"_class_name": "StableDiffusionPipeline"}'),
        ("modules.json", '[{"path": "", "type": "sentence_transformers.base.modules.router.Router"}]'),
    ],
)
def test_a_folder_of_several_models_says_which_to_name(make, file, content):
    part = make(folders.bert, "whole/encoder")
    (part.parent / file).write_text(content)
    with pytest.raises(LayerlagError, match=f"Name one of encoder, as in {part}"):
        feeds(part.parent)
