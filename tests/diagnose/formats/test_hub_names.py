"""`hf:NAME` downloads one set of weights, with the config and tokenizer files."""

import pytest

from layerlag.diagnose import LayerlagError
from layerlag.diagnose.formats.hub_download import fetch, files_to_fetch, is_hub_name

from support.extras import require

DESCRIBED = ["config.json", "1_Pooling/config.json", "spiece.model"]
SHARDS = ["model.safetensors.index.json", *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2))]
PICKLES = ["pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"]
GRAPH = ["onnx/model.onnx", "onnx/model.onnx_data"]
UNNEEDED = ["README.md", "modeling.py", "tf_model.h5", "onnx/model_int8.onnx", "runs/1/model.safetensors"]


@pytest.mark.parametrize(
    ("held", "file", "onnx", "weights"),
    [
        ([*SHARDS, *PICKLES, *GRAPH], None, False, SHARDS),
        ([*PICKLES, "2_Dense/model.safetensors"], None, False, [*PICKLES, "2_Dense/model.safetensors"]),
        ([*SHARDS, *GRAPH], None, True, GRAPH),
        (GRAPH, None, False, GRAPH),
        (SHARDS, "onnx/model_int8.onnx", False, ["onnx/model_int8.onnx"]),
    ],
)
def test_only_the_needed_files_are_chosen(held, file, onnx, weights):
    assert sorted(files_to_fetch("hf:a/b", [*DESCRIBED, *UNNEEDED, *held], file, onnx)) == sorted(
        DESCRIBED + weights
    )


def test_a_file_of_that_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hf:mine").touch()
    assert is_hub_name("hf:other") and not is_hub_name("hf:mine")


def test_offline_the_cache_serves(tmp_path, monkeypatch):
    require("hf")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--a--b/snapshots" / ("c" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    assert fetch(f"hf:a/b@{'c' * 40}") == snapshot
    with pytest.raises(LayerlagError, match="not in the cache"):
        fetch("hf:a/absent")
