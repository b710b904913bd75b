"""The lines of NumPy that turn token embeddings into sentence embeddings, as sentence-transformers does.

That library's own ONNX files hold only the transformer. It runs the later stages of modules.json, such as
pooling, in torch. Each line here reads the variable `output` and assigns the stage's result to it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerlag.diagnose.base.wording import literal
from layerlag.diagnose.formats.hub import ModelFolder

EMBEDDING = "sentence_embedding"
_MASK = 'mask = inputs["attention_mask"][:, :, None].astype(output.dtype)'
# For each pooling mode: its flag in an older config, and its formula. Such flags are applied in this order.
_POOLINGS = {
    "cls": ("cls_token", "output[np.arange(len(output)), mask.argmax(1)[:, 0]]"),
    "max": ("max_tokens", "np.where(mask, output, -np.inf).max(1)"),
    "mean": ("mean_tokens", "(output * mask).sum(1) / mask.sum(1)"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "(output * mask).sum(1) / np.sqrt(mask.sum(1))"),
    "weightedmean": (
        "weightedmean_tokens",
        "(output * mask * mask.cumsum(1)).sum(1) / (mask * mask.cumsum(1)).sum(1)",
    ),
    "lasttoken": ("lasttoken", "output[np.arange(len(output)), mask.cumsum(1).argmax(1)[:, 0]]"),
}
_ACTIVATIONS = {"Identity": "{}", "Tanh": "np.tanh({})", "ReLU": "np.maximum({}, 0)"}
_NORMALIZE = "output /= np.linalg.norm(output, axis=-1, keepdims=True)"


def has_pooling(folder: ModelFolder) -> bool:
    return any(_kind(entry) == "Pooling" for entry in folder.modules)


def stage_lines(folder: ModelFolder, has_prompt: bool) -> list[str]:
    """The lines for the stages after the transformer. They end in a comment if one has no NumPy form here."""
    lines: list[str] = []
    for entry in folder.modules[1:]:
        kind, config = _kind(entry), folder.settings(str(Path(entry["path"], "config.json")))
        own = []
        if isinstance(config, Mapping) and config.get("module_input_name", EMBEDDING) == EMBEDDING:
            if kind == "Pooling" and (config.get("include_prompt", True) or not has_prompt):
                own = _pooling(config)
            elif kind == "Dense":
                own = _dense(config, folder.path / entry["path"] / "model.safetensors")
            elif kind == "Normalize":
                own = [_NORMALIZE]
        if not own:
            return [
                *lines,
                f"# `output` still lacks the stage {literal(entry['path'])} and any later ones. "
                'SentenceTransformer(FOLDER, backend="onnx") runs them all.',
            ]
        lines += own
    return lines


def _kind(entry: Mapping[str, Any]) -> str:
    """The name of the stage's class, or "" for a class that is not the library's own."""
    name = str(entry["type"])
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else ""


def _pooling(config: Mapping[str, Any]) -> list[str]:
    flagged = [mode for mode, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes = [*map(str, stated if isinstance(stated, list) else [stated])]
    if not all(mode in _POOLINGS for mode in modes):
        return []
    formulas = ", ".join(_POOLINGS[mode][1] for mode in modes)
    return [_MASK, f"output = np.hstack([{formulas}])" if modes[1:] else f"output = {formulas}"]


def _dense(config: Mapping[str, Any], weights: Path) -> list[str]:
    activation = _ACTIVATIONS.get(str(config.get("activation_function", "Tanh")).rpartition(".")[2])
    if not activation or config.get("use_residual") or not weights.is_file():
        return []
    product = 'output @ dense["linear.weight"].T' + ' + dense["linear.bias"]' * bool(config.get("bias", True))
    return [
        f"dense = safetensors.numpy.load_file({literal(str(weights))})",
        f"output = {activation.format(product)}",
    ]
