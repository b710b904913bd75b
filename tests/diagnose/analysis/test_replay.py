import numpy as np
import pytest

from support.cli import layerlag, layerlag_json, refusal
from support.networks import decayed, normal


@pytest.fixture
def saved(tmp_path):
    np.savez(
        tmp_path / "pair.npz", w=normal(16, 8, 3, 3), x=decayed(normal(16, 12, 12), [0]).astype(np.float64)
    )
    return "--weight", f"{tmp_path}/pair.npz:w", "--activation", f"{tmp_path}/pair.npz:x"


def test_all_three_modes_on_each_engine(saved):
    engines = ("onnxruntime", "native", "im2col")
    flags = [word for engine in engines for word in ("--engine", engine)]
    report = layerlag_json("replay", *saved, "--groups", 2, "--stride", 2, "--pad", 1, *flags, code=1)
    assert [(replay["engine"], replay["mode"], replay["subnormal_seen"]) for replay in report["replays"]] == [
        (engine, mode, mode == "as-is") for engine in engines for mode in ("as-is", "ftz", "clamp")
    ]
    assert all(replay["max_error"] < 1e-6 and len(replay["samples"]) >= 6 for replay in report["replays"])


def test_a_threshold_that_cuts_signal_shows_as_error(saved):
    clamped = layerlag_json("replay", *saved, "--groups", 2, "--threshold", 0.5, code=1)["replays"][2]
    assert clamped["threshold"] == 0.5 and clamped["max_error"] > 0.01


def test_the_table(saved):
    shown = layerlag("replay", *saved, "--groups", 2).stdout
    assert all(word in shown for word in ("Conv 16→16, 3×3 on 12×12", "projected", "as-is", "ftz", "clamp"))


def test_channels_that_do_not_match_suggest_the_flag(saved):
    assert "--groups 2" in refusal("replay", *saved)
