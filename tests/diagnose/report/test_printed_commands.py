"""Every command that a report prints is pasted as it is, and so is every command that those print."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from layerlag.diagnose import clean, scan
from layerlag.diagnose.formats import open_checkpoint
from layerlag.diagnose.formats.registry import cleaned_name

from support import decayed_nets
from support.checkpoints import save_safetensors
from support.cli import commands_in, run_here
from support.extras import require
from support.library_files import save_gguf
from support.networks import Net, decayed, normal, session, slope_net
from support.real_models import MODELS, real_model


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(*first):
    """Runs the `first` commands and then every printed one, checks what each wrote, and returns them all."""
    commands = [*first]
    for command in commands:
        _, verb, *words = shlex.split(command)
        if {"FILE:FACTORY", "FILE"} & {*words}:  # only the user can fill these in
            continue
        code, text = run_here(f"{command} --json{' --force' * ('-o' in words)}")
        Path("report.json").write_text(text)
        report = json.loads(text)
        assert code in (0, 1) if verb in ("scan", "diagnose") else code == 0, command
        if verb == "clean":
            assert not report["summary"]["subnormal_ops_after"], command
            assert "--allow-partial" in words or run_here(f"layerlag scan '{report['output']}'")[0] == 0
        if verb == "optimize" and report["output"]:
            onnx.checker.check_model(report["output"])
        screen = run_here("layerlag report report.json --all")[1]
        printed = [shlex.join(shlex.split(line)) for line in commands_in(screen, "layerlag ")]
        printed += [finding["command"] for finding in report["findings"] if finding["command"]]
        commands += [line for line in dict.fromkeys(printed) if line not in commands]
    return commands


def harmless_net():
    """A bias with subnormal and tiny values, which are only added and so cost nothing."""
    bias = decayed(decayed(normal(16, 1, 1), [0]), slice(1, 9), 1e-25)
    return Net(normal(1, 16, 12, 12)).conv("conv").add("shift", "Add", bias)


def weights_with_tiny_values(path):
    tensors = {"w": decayed(normal(16, 16), slice(4), 1e-25), "epsilon": np.float32([1e-30])}
    return save_safetensors(Path(path), tensors)


@pytest.mark.parametrize("net", [slope_net, harmless_net])
def test_the_steps_from_scan_end_in_a_model_that_passes_it(net):
    net().save(Path())
    assert run_here("layerlag scan net.onnx")[0] == 1
    assert "layerlag clean net.onnx -o net-clean.onnx" in follow("layerlag scan net.onnx")


def test_weights_without_a_graph_are_cleaned_of_tiny_values_and_keep_their_epsilon():
    weights_with_tiny_values("epoch-1.safetensors")
    _, diagnose, _ = follow("layerlag scan epoch-1.safetensors")
    assert "--module" in diagnose
    assert open_checkpoint(Path("epoch-1-clean.safetensors")).tensors["epsilon"].load() > 0


def test_the_steps_keep_the_target_and_accept_the_same_missing_layers():
    model = slope_net().add("last", "Unknown", normal(4), domain="vendor").proto()
    onnx.save(model, "net.onnx")
    _, cleaning, *_ = follow("layerlag diagnose net.onnx --target intel-avx2")
    assert cleaning.endswith("--target intel-avx2 --allow-partial")
    assert scan("net-clean.onnx").files[0].checked_in is None


@pytest.mark.parametrize("build", decayed_nets.ORDINARY)
def test_the_steps_for_every_generated_model_with_decayed_weights(build):
    model, inputs = build(0, 1e-39).write(Path())
    commands = follow(f"layerlag scan {model}", f"layerlag diagnose {model} --input {inputs}")
    assert "clean" in {command.split()[1] for command in commands}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in MODELS.glob("*-*")))
def test_the_steps_for_every_real_model(name):
    folder = real_model(name)
    verbs = ["scan"] if name.startswith(("pt-", "st-")) else ["scan", "diagnose"]  # those have no graph
    commands = follow(*(shlex.join(["layerlag", verb, str(folder)]) for verb in verbs))
    if name in ("mx-mobileface-v2", "mx-mobileface-v3"):  # subnormals slow these two on Intel CPUs
        assert "clean" in {command.split()[1] for command in commands}


def test_the_record_of_harmless_values_holds_only_for_the_file_that_was_run():
    assert clean(harmless_net().save(Path()), "out.onnx").harmless == ["shift.w1"]
    assert clean("net.onnx", "out.onnx", force=True).harmless == ["shift.w1"]  # with the record in force
    assert scan("out.onnx").findings[0].code == "checked-values"
    harmless_net().conv("another").save(Path(), "out.onnx")
    assert scan("out.onnx").reaches("suspect")
    Path(".out.onnx.checked.json").write_text("[")
    assert scan("out.onnx").reaches("suspect")


def test_a_run_that_shows_nothing_about_the_values_replaces_an_earlier_record():
    require("opencv")
    assert clean(path := harmless_net().save(Path()), "out.onnx").harmless
    assert not clean(path, "out.onnx", force=True, deploy="opencv").harmless  # OpenCV flushes
    assert scan("out.onnx").reaches("suspect")


def table_net(factor):
    """The sample reads only ordinary rows of the table."""
    net = Net(np.arange(4)[None]).add("rows", "Gather", "x", of="table")
    net.weights["table"] = decayed(normal(1000, 8), slice(900, None), factor)
    return net


@pytest.mark.parametrize("factor", [1e-39, 1e-25])
def test_tiny_rows_that_the_run_did_not_read_are_zeroed_and_not_called_harmless(factor):
    net = table_net(factor).add("shift", "Add", normal(8))
    assert not clean(net.save(Path()), "out.onnx").harmless
    table = open_checkpoint(Path("out.onnx")).tensors["table"].load()
    assert not table[900:].any() and (table[:900] == net.weights["table"][:900]).all()
    assert run_here("layerlag scan out.onnx")[0] == 0


def test_rows_that_normalising_restores_are_kept_and_scan_does_not_suggest_clean_again():
    net = table_net(5e-20).add("unit", "LpNormalization", p=1)
    assert not clean(net.save(Path()), "out.onnx").harmless
    np.testing.assert_array_equal(
        open_checkpoint(Path("out.onnx")).tensors["table"].load(), net.weights["table"]
    )
    assert run_here("layerlag scan out.onnx")[0] == 1
    assert follow("layerlag scan out.onnx")[1:] == [
        "layerlag diagnose out.onnx",
        "layerlag scan out.onnx --fail-on problem",
    ]
    assert run_here("layerlag scan out.onnx --fail-on problem")[0] == 0


def test_scan_suggests_clean_again_after_a_stricter_tolerance_kept_values():
    net = table_net(1e-20).add("scale", "Mul", 1e13).add("shift", "Add", 1.0)
    assert clean(net.save(Path()), "out.onnx", tolerance=1e-9).withheld
    assert "layerlag clean out.onnx -o out-clean.onnx" in follow("layerlag scan out.onnx")


def test_a_table_whose_tiny_rows_are_all_scaled_up_is_kept_and_clean_succeeds():
    net = table_net(1.0).add("scale", "Mul", 1e20)
    net.weights["table"] *= np.float32(1e-20)
    report = clean(net.save(Path()), "out.onnx")
    assert not report.changes and [item.tensor for item in report.withheld] == ["table"]


@pytest.mark.parametrize(("test", "use"), [("Equal", "Where"), ("Cast", "Where"), ("Greater", "Cast")])
def test_tiny_rows_are_kept_if_the_model_masks_rows_of_zeros(test, use):
    net = table_net(1e-25).add("size", "Abs").add("sum", "ReduceSum", np.array([-1]))
    net = net.add("mask", test, to=onnx.TensorProto.BOOL) if test == "Cast" else net.add("mask", test, 0.0)
    net = net.add("y", use, to=onnx.TensorProto.FLOAT) if use == "Cast" else net.add("y", use, normal(8), 2.0)
    clean(path := net.save(Path()), "out.onnx", net.feeds)
    unread = {"x": np.array([[0, 900, 950, 999]])}
    np.testing.assert_array_equal(session("out.onnx").run(None, unread), session(path).run(None, unread))


def test_a_gguf_file_is_cleaned_of_what_can_be_and_its_subnormal_scales_are_accepted():
    require("gguf")
    block = np.array([[0] + [0x22] * 16], np.uint8)  # an MXFP4 block whose scale is subnormal
    save_gguf(Path("net.gguf"), {"w": decayed(normal(16, 16), [0]), "q": (block, "MXFP4")})
    zero, accept = commands_in(run_here("layerlag scan net.gguf")[1], "layerlag ")[-2:]
    assert [run_here(command)[0] for command in (zero, accept)] == [0, 0]
    assert [tensor.name for tensor in scan("net-clean.gguf").files[0].suspects] == ["q.scales"]
    code, screen = run_here("layerlag scan net-clean.gguf")
    assert code == 1 and commands_in(screen, "layerlag ")[1:] == [accept]


def test_cleaning_without_a_check_leaves_variances_and_optimiser_state():
    tiny = np.full(64, 1e-25, np.float32)
    np.savez("run.npz", **{"fc.weight": tiny, "bn.running_var": tiny, "state.exp_avg_sq": tiny})
    assert [change.tensor for change in clean("run.npz", "out.npz", threshold=1.1e-19).changes] == [
        "fc.weight"
    ]


def test_values_that_still_slow_the_model_are_not_recorded_as_harmless():
    assert not clean(slope_net().save(Path()), "out.onnx", threshold=1e-44).harmless
    assert scan("out.onnx").reaches("suspect")


@pytest.mark.parametrize(
    "name",
    [
        "net-clean-0001.params",
        "a.b-clean.weights.h5",
        "best-clean.pth.tar",
        "model-clean.safetensors.index.json",
        "pytorch_model-clean.bin",
        "weights-clean",
    ],
)
def test_the_suggested_name_keeps_the_ending_that_loaders_need(name):
    assert cleaned_name(Path(name.replace("-clean", ""))) == name
