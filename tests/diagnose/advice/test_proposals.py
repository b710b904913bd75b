"""What is proposed for a model with a given profile."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from layerlag.diagnose.advice.proposals import propose
from layerlag.diagnose.advice.trials import AdviceTrials
from layerlag.diagnose.engines.protocol import EngineNode
from layerlag.diagnose.rewrites.editor import rewritten

from support.explained import Net, profiled, with_times


@pytest.mark.parametrize(("share", "named"), [(0.06, ["there", "back"]), (0.02, [])])
def test_transposes_that_follow_no_convolution_are_named_if_they_cost_much(tmp_path, share, named):
    net = Net(1, 16, 8, 8)
    x = net.add("Transpose", "x", perm=[0, 2, 3, 1], name="there")
    net.conv(net.add("Transpose", net.add("CumSum", x, np.array(3)), perm=[0, 3, 1, 2], name="back"), 16, 16)
    nodes = [EngineNode("", "Transpose", share, "there"), EngineNode("", "Conv", 1 - share, "conv0")]
    model = with_times(profiled(net.save(tmp_path / "net.onnx")), nodes)
    assert [layer for proposal in propose(model) for layer in proposal.layers] == named


@pytest.mark.parametrize(
    ("share", "expected"), [(0.02, []), (0.1, [(True, True)]), (0.2, [(True, False), (False, False)])]
)
def test_costly_reorders_call_for_another_prelu_and_then_for_another_layout(tmp_path, share, expected):
    net = Net(1, 16, 8, 8)
    net.conv(net.add("PRelu", net.conv("x", 16, 16, 1), net.normal(16, 1, 1), name="act"), 16, 16, 1)
    nodes = [EngineNode("", op, share / 2, "act", True) for op in ("ReorderInput", "ReorderOutput") * 2]
    nodes.append(EngineNode("", "Conv", 1 - 2 * share, "conv0"))
    proposals = propose(with_times(profiled(net.save(tmp_path / "net.onnx")), nodes))
    assert [(each.blocked_layout, each.only_if_gain) for each in proposals] == expected
    assert all("2 times between layers" in each.description for each in proposals)


def grouped_dead_filters(net):
    return net.conv("x", 32, 32, dead=range(24), group=2)


def frozen_batchnorm(net):
    scaled = net.add("Mul", net.relu(net.conv("x", 32, 32)), net.normal(32, 1, 1))
    return net.add("Add", scaled, net.normal(32, 1, 1))


def channels_last_norm(net):
    turned = net.add("Transpose", net.conv("x", 32, 32), perm=[0, 2, 3, 1])
    centred = net.add("Sub", turned, net.add("ReduceMean", turned, axes=[3]))
    return net.add("Transpose", centred, perm=[0, 3, 1, 2])


@pytest.mark.parametrize(
    ("flaw", "code"),
    [
        (grouped_dead_filters, "dead-channels"),
        (frozen_batchnorm, "unfused-batchnorm"),
        (channels_last_norm, "layout-conversion"),
    ],
)
def test_a_flaw_is_told_with_its_cost_even_where_no_change_can_be_built(tmp_path, flaw, code):
    net = Net(1, 32, 28, 28)
    net.add("Softmax", net.relu(net.conv(net.relu(flaw(net)), 32, 32)))
    model = profiled(net.save(tmp_path / "net.onnx"))
    model = with_times(model, [replace(node, seconds=1e-3) for node in model.profile.nodes])
    told = [each for each in propose(model) if not each.only_if_gain]
    assert any(each.code == code and "measured" in each.description for each in told)


def test_weights_that_are_inputs_stay_so_in_every_trial_but_the_one_that_cures_it(tmp_path):
    net = Net(1, 8, 28, 28)
    net.batchnorm(net.conv("x", 8, 8), 8)
    model = profiled(net.save(tmp_path / "net.onnx", listed=True))

    def listed(sites):
        written = AdviceTrials(model, tmp_path, thorough=False).load(rewritten(model, sites)).path
        return len(onnx.load(written).graph.input) - 1

    proposals = [each for each in propose(model) if each.code == "unfused-batchnorm"]
    assert (listed([]), [listed(each.sites) for each in proposals]) == (6, [2, 0])


@pytest.mark.parametrize(("share", "is_told"), [(1e-5, False), (0.05, True)])
def test_a_flaw_that_costs_next_to_nothing_is_not_told(tmp_path, share, is_told):
    net = Net(1, 16, 8, 8)
    net.batchnorm(net.relu(net.conv("x", 16, 16)), 16, "norm")
    nodes = [EngineNode("", "BatchNormalization", share, "norm"), EngineNode("", "Conv", 1 - share, "conv0")]
    (proposal,) = propose(with_times(profiled(net.save(tmp_path / "net.onnx")), nodes))
    assert (proposal.code, proposal.only_if_gain) == ("unfused-batchnorm", not is_told)


def test_a_scale_and_a_shift_are_not_called_batchnorm(tmp_path):
    net = Net(1, 32, 28, 28)
    net.conv(net.relu(frozen_batchnorm(net)), 32, 32)
    proposals = propose(profiled(net.save(tmp_path / "net.onnx")))
    headlines = [each.headline for each in proposals if each.code == "unfused-batchnorm"]
    assert headlines == ["The engine leaves scales and shifts unfused"]
