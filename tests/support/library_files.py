"""Small decayed files in the formats whose own libraries are optional. Each library loads on first use."""

import os
import warnings

import numpy as np

from support.checkpoints import decayed
from support.extras import require


def save_gguf(path, tensors=None, fill=lambda writer: None, **options):
    """A tensor is an array, or its bytes and the name of their type."""
    require("gguf")
    import gguf

    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "", "é" * 40])
    writer.add_token_scores([0.0, 1e-40, 2.0])
    fill(writer)
    for name, tensor in ({"conv_weight": decayed()} if tensors is None else tensors).items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def imported_keras():
    require("torch")
    require("keras")
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras


def keras_model():
    """It has 3 subnormals in a kernel, 2 in a moving mean and 1 in its optimiser."""
    keras = imported_keras()
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), layers.Conv2D(3, (4, 3), name="stem"), layers.BatchNormalization(name="bn")]
    )
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.layers[0].kernel.assign(decayed())
    model.layers[1].moving_mean.assign(decayed((3,), subnormals=2))
    model.optimizer.variables[2].assign(decayed(subnormals=1))
    return model


def save_keras(path):
    model = keras_model()
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


def save_program(path, module=None, example=None):
    """As a .pt2 file or, under any other name, as traced TorchScript."""
    require("torch")
    import torch

    if module is None:
        module, example = torch.nn.Conv2d(3, 4, 3), (torch.ones(1, 3, 8, 8),)
        module.weight.data = torch.from_numpy(decayed())
    with warnings.catch_warnings(action="ignore"):
        if path.suffix == ".pt2":
            torch.export.save(torch.export.export(module.eval(), example), path)
        else:
            torch.jit.trace(module.eval(), example).save(path)
    return path


# Each writes into a folder a file whose one suspect is `decayed()`, and returns its path.
LIBRARY_WRITERS = {
    "gguf": lambda folder: save_gguf(
        folder / "net.gguf", {"conv_weight": decayed(), "blocks": (np.ones((2, 144), np.uint8), "Q4_K")}
    ),
    "keras": lambda folder: save_keras(folder / "net.keras"),
    "keras-h5": lambda folder: save_keras(folder / "net.h5"),
    "keras-weights": lambda folder: save_keras(folder / "net.weights.h5"),
    "pt2": lambda folder: save_program(folder / "net.pt2"),
    "torchscript": lambda folder: save_program(folder / "net.pt"),
}
