"""In CI, a test of the real models can't skip unnoticed."""

from pathlib import Path

import pytest

TESTS = """
    import pytest
    from support.real_models import real_model

    def opened(name): return real_model(name)

    def test_present(): real_model("present")
    def test_absent(): real_model("absent")
    def test_skips_after(): opened("present"), pytest.importorskip("no_such_library")
    def test_unrelated(): pytest.skip("it reads no model")
    def test_skips_before(): pytest.skip("later"), real_model("present")
    def test_hardware(): real_model("present"), pytest.skip("this CPU has no avx512")

    @pytest.mark.skip
    def test_switched_off(): real_model("present")
"""


@pytest.mark.parametrize(
    ("folder", "required", "passed", "failing"),
    [
        ("models", "torch,models", 1, {"absent", "skips_after", "skips_before", "switched_off"}),
        ("models", "torch", 1, set()),
        ("nowhere", "torch,models", 0, set()),
    ],
    ids=["ci", "by hand", "ci in a plain clone"],
)
def test_which_skips_fail(pytester, monkeypatch, folder, required, passed, failing):
    (pytester.path / "models" / "present").mkdir(parents=True)
    monkeypatch.setenv("LAYERLAG_MODELS", str(pytester.path / folder))
    monkeypatch.setenv("LAYERLAG_REQUIRE", required)
    pytester.makepyfile(test_a=TESTS)
    pytester.makeconftest(
        f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\n"
        "pytest_plugins = ['support.real_models']"
    )
    result = pytester.runpytest_subprocess()
    failed = [line.split()[1] for line in result.outlines if line.startswith(("FAILED", "ERROR "))]
    assert {name.removeprefix("test_a.py::test_") for name in failed} == failing
    outcomes = result.parseoutcomes()
    assert (outcomes.get("passed", 0), outcomes["skipped"]) == (passed, 7 - passed - len(failing))
    assert result.ret == bool(failing)
