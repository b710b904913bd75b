"""Writes small MXNet files by hand, with no MXNet."""

import json

import numpy as np

from layerlag.diagnose.formats.mxnet import params


def write_symbol(path, layers, heads=None, key="attrs"):
    """`layers` holds (operator, name, inputs, options). An input that no layer has made is a variable."""
    nodes, index = [], {}
    for op, name, inputs, options in layers:
        for source in inputs.split():
            if source not in index:
                index[source] = len(nodes)
                nodes.append({"op": "null", "name": source, "inputs": []})
        entries = [[index[source], 0] for source in inputs.split()]
        index[name] = len(nodes)
        nodes.append({"op": op, "name": name, "inputs": entries, key: options})
    variables = [position for position, node in enumerate(nodes) if node["op"] == "null"]
    outputs = [[index[name], 0] for name in heads or [layers[-1][1]]]
    path.write_text(json.dumps({"nodes": nodes, "arg_nodes": variables, "heads": outputs}, indent=2))
    return path


def write_weights(path, **shapes):
    random = np.random.default_rng(0)
    arrays = {
        f"arg:{name}": random.uniform(0.5, 1.5, dims).astype(np.float32) for name, dims in shapes.items()
    }
    params.save(path, arrays)
    return path


CONV = ("Convolution", "conv", "data conv_weight", {"kernel": "(3, 3)", "num_filter": "4", "no_bias": "True"})
NORM = ("BatchNorm", "bn", "conv bn_gamma bn_beta bn_moving_mean bn_moving_var", {})
WEIGHTS = {"conv_weight": (4, 3, 3, 3), **dict.fromkeys(NORM[2].split()[1:], (4,))}
