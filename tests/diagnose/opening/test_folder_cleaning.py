"""`clean FOLDER -o FOLDER`: the copy loads in its library as the original did, or nothing is written."""

import shlex
from pathlib import Path

import pytest

from layerlag.diagnose import LayerlagError, clean
from layerlag.diagnose.execution.options import Options
from layerlag.diagnose.opening import open_source

from support.extras import require
from support.penalty import skip_without_traps

require("hf")
import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from support import model_folders as folders  # noqa: E402

DENSE = "encoder.layer.1.intermediate.dense.weight"


@pytest.fixture(autouse=True)
def _traps():
    skip_without_traps()


def differing(a, b):
    before, after = folders.digests(a), folders.digests(b)
    assert before.keys() == after.keys()
    return [name for name in before if before[name] != after[name]]


def test_a_sharded_snapshot_with_tied_weights_is_copied_and_left_alone(make, tmp_path):
    folder = folders.gpt2(tmp_path / "sharded", max_shard_size="30KB")
    folders.plant(folder, planted := "transformer.wte.weight", rows=(slice(None), slice(None, None, 4)))
    torch.save({"stale": torch.ones(1)}, folder / "pytorch_model.bin")
    snapshot = folders.as_snapshot(folder, tmp_path / "cache")
    with open_source(snapshot, None, None, Options()) as opened:
        assert shlex.split(str(opened.source.cleaning))[2:] == [str(snapshot), "-o", "sharded-clean"]
    report = clean(snapshot, out := Path("sharded-clean"), text="the lazy dog")
    assert [change.tensor for change in report.changes] == [planted]
    assert report.summary.subnormal_ops_before > report.summary.subnormal_ops_after == 0
    assert "pytorch_model.bin" in report.notes[0]
    assert differing(folder, snapshot) == [] and len(differing(folder, out)) == 1
    assert not any(path.is_symlink() for path in out.iterdir())
    old, new = map(transformers.AutoModelForCausalLM.from_pretrained, (folder, out))
    assert new.lm_head.weight is new.transformer.wte.weight and not new.lm_head.weight[:, ::4].any()
    assert torch.equal(*(model(torch.tensor([[5, 7, 11]])).logits for model in (old, new)))


def test_a_pipelines_later_module_is_cleaned_in_its_own_file(make):
    from sentence_transformers import SentenceTransformer

    folder = folders.plant(make(folders.sentences), planted := "2_Dense/linear.weight")
    assert [change.tensor for change in clean(folder, "new").changes] == [planted]
    assert differing(folder, Path("new")) == ["2_Dense/model.safetensors"]
    old, new = (SentenceTransformer(path, device="cpu").encode(["the fox"]) for path in (str(folder), "new"))
    assert old.tobytes() == new.tobytes()


def test_experts_that_the_library_joins_are_cleaned_where_they_are_stored(make, tmp_path):
    config = transformers.MixtralConfig(
        **folders.SIZES, **folders.TOKENS, num_key_value_heads=2, num_local_experts=2
    )
    folder = folders.saved(tmp_path / "experts", transformers.MixtralForCausalLM, config, folders.tokenizer())
    folders.plant(folder, planted := "model.layers.1.block_sparse_moe.experts.1.w3.weight")
    report = clean(folder, "new", text="the fox")
    assert [change.tensor for change in report.changes] == [planted]
    assert report.summary.subnormal_ops_after == 0
    clean(folder, "high", text="the fox", threshold=1e-4, tolerance=1)
    old, new = (load_file(Path(each, "model.safetensors")) for each in (folder, "high"))
    neighbour = planted.replace("experts.1", "experts.0")  # joined with `planted`, but has no tiny value
    assert not torch.equal(new[neighbour], old[neighbour])
    assert torch.equal(new[neighbour], old[neighbour].where(old[neighbour].abs() >= 1e-4, 0))


def test_tiny_weights_that_a_later_layer_scales_up_are_kept(make):
    folder = make(folders.gpt2)

    def scale(key, factor):
        folders.edit_weights(folder, key, lambda tensors, name: tensors[name].mul_(factor))

    scale("transformer.h.0.mlp.c_fc.weight", 1e-36)
    scale("transformer.h.0.mlp.c_proj.weight", 1e37)
    with pytest.raises(LayerlagError, match="was not cleaned"):
        clean(folder, "new", text="the fox", threshold=1e-30)
    assert sorted(path.name for path in Path().iterdir()) == ["model"]


def test_a_change_that_is_only_rounding_is_accepted_and_said(make):
    folder = make(folders.bert)

    def with_ties(tensors, name):
        for key, tensor in tensors.items():
            if tensor.dim() > 1:
                tensors[key] = (tensor * 10).bfloat16().float()
        tensors[name][::4] = 1e-37
        tensors[name.replace("weight", "bias")][::4] = 0

    folders.edit_weights(folder, "encoder.layer.0.intermediate.dense.weight", with_ties)
    text = [" ".join(folders.WORDS[start:] * 2) for start in range(8)]
    report = clean(folder, "new", text=text)
    change = report.summary.max_output_change  # how far the broken ties spread depends on the host's kernels
    assert 0 < change < 1e-3 and ("only by rounding" in report.notes[0]) == (change > 1e-6)
    assert report.summary.subnormal_ops_after < report.summary.subnormal_ops_before / 10


def test_force_replaces_only_another_model_folder(make):
    folder, other = folders.plant(make(folders.bert), DENSE), make(folders.gpt2, "other")
    Path("papers").mkdir()
    Path("papers/thesis.txt").write_text("mine")
    Path("link").symlink_to(folder)
    for out in ("model", "model/new", ".", "papers", "papers/thesis.txt", "link", "absent/new"):
        with pytest.raises(LayerlagError, match="another -o"):
            clean(folder, out, force=True)
    with pytest.raises(LayerlagError, match=r"generation_config\.json"):
        clean(folder, other, force=True)
    (other / "generation_config.json").unlink()
    with pytest.raises(LayerlagError, match="--force"):
        clean(folder, other)
    clean(folder, other, force=True)
    assert differing(folder, other) == ["model.safetensors"]
    assert sorted(path.name for path in Path().iterdir()) == ["link", "model", "other", "papers"]


def test_a_files_name_still_gets_the_weights_alone(make):
    report = clean(folders.plant(make(folders.bert), DENSE), "new.safetensors")
    assert [change.tensor for change in report.changes] == [DENSE] and Path("new.safetensors").is_file()


def test_a_factory_builds_a_folder_that_needs_code(make):
    folder = folders.plant(make(folders.bert), DENSE)
    folders.edit_config(folder, auto_map={"AutoModel": "own.OwnModel"})
    Path("folder_factory.py").write_text(
        "from transformers import BertConfig, BertModel\n"
        "def build(): return BertModel(BertConfig.from_json_file('model/config.json'))"
    )
    report = clean(folder, "new", text="the fox", module="folder_factory:build")
    assert [change.tensor for change in report.changes] == [DENSE]
    assert differing(folder, Path("new")) == ["model.safetensors"]
