"""The tuner's search, on a device with a made-up clock, and its file."""

import json
import math
import re
from dataclasses import replace

import pytest

from layerlag.kernels.conv import reference
from layerlag.kernels.conv.operands import Convolution
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.gpu import convolution, tunings
from layerlag.kernels.gpu.device import DeviceError
from layerlag.kernels.gpu.tunings import UNTUNED, Launch, Tuning

from support.convolutions import DENSE, DEPTHWISE, device_of

WIDE = replace(DENSE, filters=64)
BEST = Launch(work_group=32, filters=16, pixels=4)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERLAG_CACHE", str(tmp_path / "cache"))


def tuning(shape=DENSE, launch=BEST, seconds=1.0, device="GPU (one)"):
    return Tuning(device=device, shape=shape, launch=launch, seconds=seconds)


def search(monkeypatch, wrong=lambda launch: False, refused=lambda launch: False, max_work_group=256):
    class Candidate:
        def __init__(self, device, conv, launch):
            if refused(launch):
                raise DeviceError("out of registers")
            self.launch, self.conv = launch, conv

        def run(self):
            sizes = (self.launch.work_group or 1024) / 32, self.launch.filters / 16, self.launch.pixels / 4
            return 1 + sum(abs(math.log2(size)) for size in sizes)

        def output(self):
            return reference.convolve(self.conv) * (1.001 if wrong(self.launch) else 1)

    monkeypatch.setattr(convolution, "prepare", Candidate)
    return convolution.tune(
        type("Device", (), {"label": "GPU (one)", "max_work_group": max_work_group}), WIDE
    ).launch


def test_the_search_finds_the_fastest_launch_that_the_device_allows(monkeypatch):
    assert search(monkeypatch) == BEST
    assert search(monkeypatch, max_work_group=16) == replace(BEST, work_group=16)


@pytest.mark.parametrize(("fault", "cause"), [("wrong", "error of 0.001"), ("refused", "out of registers")])
def test_a_faulty_candidate_is_never_chosen(monkeypatch, fault, cause):
    assert search(monkeypatch, **{fault: lambda launch: launch.filters >= 16}) == replace(BEST, filters=8)
    with pytest.raises(DeviceError, match=f"ran correctly.*{cause}"):
        search(monkeypatch, **{fault: lambda launch: True})


def test_the_nearest_shape_is_of_the_same_device_and_kernel():
    small, large = tuning(), tuning(replace(WIDE, size=(100, 100)))
    known = [tuning(WIDE, device="GPU (other)"), tuning(DEPTHWISE), small, large]
    assert tunings.nearest(known, "GPU (one)", replace(DENSE, size=(12, 12))) == small
    assert tunings.nearest(known, "GPU (one)", replace(WIDE, size=(70, 70))) == large
    assert tunings.nearest([small, large], "GPU (one)", DEPTHWISE) is None
    assert tunings.nearest(known, "GPU (third)", DENSE) is None


def test_an_untuned_shape_is_launched_as_the_nearest_tuned_one(monkeypatch):
    device, compiled = device_of("opencl"), []
    compile = device.compile
    monkeypatch.setattr(device, "compile", lambda text, *rest: compiled.append(text) or compile(text, *rest))

    def tile():
        convolution.prepare(device, Convolution.random(DENSE))
        return tuple(map(int, re.findall(r"#define (?:FILTERS|PIXELS) (\d+)", compiled[-1])))

    assert tile() == (UNTUNED.filters, UNTUNED.pixels)
    tunings.save_tunings([tuning(WIDE, device=device.label)])
    assert tile() == (BEST.filters, BEST.pixels)


def test_merging_keeps_the_faster_and_tuning_again_keeps_the_newer():
    slow = tuning(launch=UNTUNED, seconds=2.0)
    tunings.save_tunings([tuning()])
    tunings.save_tunings([slow, tuning(DEPTHWISE)], keep_faster=True)
    assert tunings.cached_tunings() == [tuning(), tuning(DEPTHWISE)]
    tunings.save_tunings([slow])
    assert tunings.cached_tunings() == [slow, tuning(DEPTHWISE)]


def test_a_damaged_cache_is_an_empty_one():
    tunings.save_tunings([tuning()])
    tunings.cache_file().write_text("{")
    assert tunings.cached_tunings() == []


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("launch", "filters", "4\n#error"),
        ("launch", "filters", 4.0),
        ("launch", "pixels", 3),
        ("launch", "work_group", 0),
        ("launch", "unknown", 1),
        ("shape", "groups", 0),
        ("shape", "size", [8]),
        ("shape", "size", [8, 8, 8]),
        ("shape", "size", [8.5, 8]),
        (None, "seconds", "fast"),
        (None, "device", None),
    ],
)
def test_a_file_with_a_bad_entry_is_refused(tmp_path, part, key, value):
    content = json.loads(tunings.tunings_to_json([tuning()]))
    entry = content["tunings"][0]
    (entry[part] if part else entry)[key] = value
    (tmp_path / "bad.json").write_text(json.dumps(content))
    with pytest.raises(LayerlagError, match=r"bad\.json is not a tuning file"):
        tunings.read_tunings(tmp_path / "bad.json")


def test_a_file_of_another_version_is_refused(tmp_path):
    (tmp_path / "new.json").write_text('{"version": 99}')
    with pytest.raises(LayerlagError, match="version 99"):
        tunings.read_tunings(tmp_path / "new.json")
