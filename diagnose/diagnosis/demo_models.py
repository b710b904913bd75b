"""Generates MXNet models with random weights, shaped like the ResNets that face recognition uses.

They are for `layerlag demo`. In a "decayed" model some weights are subnormal, which slows an Intel CPU.
"""

import filecmp
import json
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from layerlag.diagnose.base.staging import publish, staging
from layerlag.diagnose.formats.mxnet import params
from layerlag.kernels.errors import LayerlagError

DEMO_SHAPE = (1, 3, 112, 112)
# How many of the 64 PReLU slopes of each residual unit are subnormal in the decayed model.
_DEMO_DECAY = {"stage1_unit1": 28, "stage1_unit2": 8, "stage1_unit3": 4}
_SLOPE = 0.25


def write_demo_pair(folder: Path) -> tuple[Path, Path]:
    """Write a decayed and a healthy model that differ only in some PReLU slopes, and return their paths."""
    network = FaceNetwork(units=[3])
    healthy = network.save(folder / "healthy")
    for unit, count in _DEMO_DECAY.items():
        network.decay([f"{unit}_relu1_gamma"], count)
    return network.save(folder / "decayed"), healthy


@dataclass(frozen=True)
class _Output:
    """A node's output. `power` is its expected mean square, which sets the next BatchNorm's variance."""

    node: int
    channels: int
    power: float


class FaceNetwork:
    """A network whose input is pixels from 0 to 255.

    `units` is the number of residual units in each stage. If `embedding` is set, a fully connected layer of
    that width ends the network.
    """

    def __init__(self, units: Sequence[int], embedding: int = 0) -> None:
        self.unit_names: list[str] = []
        self._random = np.random.default_rng(0)
        self._nodes: list[dict[str, Any]] = []
        self._arrays: dict[str, np.ndarray] = {}
        x = self._stem()
        for stage, depth in enumerate(units):
            for unit in range(depth):
                x = self._unit(f"stage{stage + 1}_unit{unit + 1}", x, 64 << stage, opens_stage=unit == 0)
        if embedding:
            self._head(x, (DEMO_SHAPE[-1] >> len(units)) ** 2, embedding)

    def decay(self, tensors: Sequence[str], count: int) -> None:
        """Make the same `count` channels of each tensor subnormal, as weight decay does to unused ones."""
        arrays = [self._arrays[f"arg:{name}"] for name in tensors]
        channels = self._random.choice(len(arrays[0]), count, replace=False)
        for array in arrays:
            # Set the bits directly, because arithmetic gives zeros in a process that has flush-to-zero on.
            bits = array.view(np.uint32)
            fractions = self._random.integers(1 << 14, 1 << 18, bits[channels].shape, np.uint32)
            bits[channels] = bits[channels] & np.uint32(1 << 31) | fractions

    def save(self, prefix: Path) -> Path:
        """Write the pair that `mxnet.model.load_checkpoint(prefix, 0)` reads, and return its weights file."""
        symbol = {
            "nodes": self._nodes,
            "arg_nodes": [index for index, node in enumerate(self._nodes) if node["op"] == "null"],
            "heads": [[len(self._nodes) - 1, 0, 0]],
            "attrs": {"mxnet_version": ["int", 10901]},
        }
        prefix.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{prefix}-symbol.json").write_text(json.dumps(symbol, indent=2))
        weights = Path(f"{prefix}-0000.params")
        params.save(weights, self._arrays)
        return weights

    def _stem(self) -> _Output:
        node = self._add("_copy", "id", [self._add("null", "data", [], __shape__=DEMO_SHAPE)])
        node = self._add("_minus_scalar", "_minusscalar0", [node], scalar=127.5)
        pixels = _Output(self._add("_mul_scalar", "_mulscalar0", [node], scalar=1 / 128), 3, 0.5)
        return self._prelu("relu0", self._batch_norm("bn0", self._convolution("conv0", pixels, 64, 3, 1)))

    def _unit(self, name: str, x: _Output, channels: int, opens_stage: bool) -> _Output:
        stride = 2 if opens_stage else 1
        y = self._convolution(f"{name}_conv1", self._batch_norm(f"{name}_bn1", x), channels, 3, 1)
        y = self._prelu(f"{name}_relu1", self._batch_norm(f"{name}_bn2", y))
        y = self._batch_norm(f"{name}_bn3", self._convolution(f"{name}_conv2", y, channels, 3, stride), 0.3)
        if opens_stage:
            x = self._batch_norm(f"{name}_sc", self._convolution(f"{name}_conv1sc", x, channels, 1, stride))
        total = self._add("elemwise_add", f"_plus{len(self.unit_names)}", [y.node, x.node])
        self.unit_names.append(name)
        return _Output(total, channels, x.power + y.power)

    def _head(self, x: _Output, pixels: int, embedding: int) -> None:
        x = self._batch_norm("bn1", x)
        dropped = self._add("Dropout", "dropout0", [x.node], p=0.4)
        weights = {
            "weight": self._filters(embedding, x.channels * pixels),
            "bias": self._random_near(0, embedding),
        }
        node = self._add("FullyConnected", "pre_fc1", [dropped], weights, num_hidden=embedding)
        self._batch_norm("fc1", _Output(node, embedding, x.power))

    def _convolution(self, name: str, x: _Output, filters: int, size: int, stride: int) -> _Output:
        node = self._add(
            "Convolution",
            name,
            [x.node],
            {"weight": self._filters(filters, x.channels, size, size)},
            kernel=(size, size),
            stride=(stride, stride),
            pad=(size // 2, size // 2),
            num_filter=filters,
            no_bias=True,
        )
        return _Output(node, filters, x.power)

    def _batch_norm(self, name: str, x: _Output, gain: float = 1.0) -> _Output:
        weights = {
            "gamma": gain * self._random_near(1, x.channels),
            "beta": gain * self._random_near(0, x.channels),
            "moving_mean": math.sqrt(x.power) * self._random_near(0, x.channels),
            "moving_var": x.power * self._random_near(1, x.channels),
        }
        node = self._add("BatchNorm", name, [x.node], weights, eps=2e-5, fix_gamma=False)
        return _Output(node, x.channels, gain**2)

    def _prelu(self, name: str, x: _Output) -> _Output:
        weights = {"gamma": _SLOPE * self._random_near(1, x.channels)}
        node = self._add("LeakyReLU", name, [x.node], weights, act_type="prelu")
        return _Output(node, x.channels, x.power * (1 + _SLOPE**2) / 2)

    def _filters(self, *shape: int) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))

    def _random_near(self, centre: float, count: int) -> np.ndarray:
        return self._random.uniform(centre - 0.1, centre + 0.1, count).astype(np.float32)

    def _add(
        self,
        op: str,
        name: str,
        inputs: Sequence[int],
        weights: Mapping[str, np.ndarray] | None = None,
        **options: object,
    ) -> int:
        """Append a node and its weights to the symbol, and return the node's index."""
        sources = list(inputs)
        for role, values in (weights or {}).items():
            self._arrays[f"{'aux' if role.startswith('moving') else 'arg'}:{name}_{role}"] = values
            sources.append(self._add("null", f"{name}_{role}", []))
        attrs = {key: str(value) for key, value in options.items()}
        self._nodes.append({"op": op, "name": name, "attrs": attrs, "inputs": [[n, 0, 0] for n in sources]})
        return len(self._nodes) - 1


def copy_missing(files: list[Path], folder: Path) -> None:
    """Copy the generated files to the folder of --keep, without replacing any file there."""
    if folder.exists() and not folder.is_dir():
        raise LayerlagError(f"--keep {folder}: it is not a folder. Choose another.")
    for file in files:
        if (folder / file.name).exists() and not filecmp.cmp(file, folder / file.name, shallow=False):
            raise LayerlagError(
                f"--keep {folder}: it already has another {file.name}. Choose an empty folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [file for file in files if not (folder / file.name).exists()]:
        with staging(first := folder / missing[0].name) as staged:
            publish(
                [shutil.copyfile(file, staged.with_name(file.name)) for file in missing], first, [], False
            )
