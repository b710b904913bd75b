"""Lowered graphs against real MXNet."""

import json

import numpy as np
import pytest

from layerlag.diagnose.formats import mxnet
from layerlag.diagnose.formats.mxnet.lowering.rules import RULES

from support import mxnet_reference
from support.lowered import assert_matches, lower, run
from support.mxnet_cases import CASES
from support.mxnet_reference import in_mxnet
from support.real_models import real_model

REAL_PAIRS = {
    "mx-mobileface-v1": (1, 1, 100, 100),
    "mx-mobileface-v2": (1, 3, 112, 112),
    "mx-mobileface-v3": (2, 3, 112, 112),
    "mx-lffd-plate-small": (1, 3, 240, 320),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return in_mxnet(mxnet_reference.write_cases, tmp_path_factory.mktemp("operators"))


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_mxnet(cases, name):
    symbol, weights, data, expected = cases[name]
    graph = lower(mxnet, symbol, weights, data=data.shape)
    assert not graph.skipped
    assert_matches(run(graph, data), expected)


def test_every_rule_has_a_case(cases):
    used = {node["op"] for symbol, *_ in cases.values() for node in json.loads(symbol.read_text())["nodes"]}
    tested = {RULES[op] for op in used - {"null"}}
    assert [op for op, rule in RULES.items() if rule not in tested] == []


def test_real_pairs_match_mxnet():
    pairs = []
    for name, shape in REAL_PAIRS.items():
        folder = real_model(name)
        pixels = np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)
        pairs.append((next(folder.glob("*symbol*.json")), next(folder.glob("*.params")), pixels))
    references = in_mxnet(mxnet_reference.run_pairs, pairs)
    for (symbol, weights, pixels), expected in zip(pairs, references, strict=True):
        graph = lower(mxnet, symbol, weights, data=pixels.shape)
        assert not graph.skipped
        assert_matches(run(graph, pixels), expected)


def test_real_detector_matches_mxnet_on_its_seeded_weights(tmp_path):
    symbol = next(real_model("mxsym-gluon-yolo3-mobilefacedet").glob("*symbol.json"))
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 64, 64, 3)).astype(np.float32)
    graph = lower(mxnet, symbol, data=pixels.shape)
    stored = mxnet.graph_tensors(symbol)
    arrays = {f"arg:{name}": graph.constants[name].load() for name in stored}
    mxnet.params.save(tmp_path / "seeded.params", arrays)
    [expected] = in_mxnet(mxnet_reference.run_pairs, [(symbol, tmp_path / "seeded.params", pixels)])
    assert not graph.skipped
    assert_matches(run(graph, pixels), expected)
