"""Probes around a library that saves the FP mode as it starts and loads it to work, as OpenVINO does."""

import ctypes

import pytest

from layerlag.probes import count_subnormal_ops, no_subnormals
from layerlag.probes.trap.counter import why_cannot_trap

from support.programs import compiled
from support.scripts import run_script

pytestmark = pytest.mark.skipif(why_cannot_trap() is not None, reason=str(why_cannot_trap()))

SOURCE = """
unsigned kept;
void start(int flushed) { kept = (_mm_getcsr() & ~0x3f) | (flushed ? 0x8040 : 0); }
void *infer(void *unused) {
    unsigned callers = _mm_getcsr();
    _mm_setcsr(kept), stall_for(0.1), _mm_setcsr(callers);
    return NULL;
}
void infer_unpatched(void) {
    unsigned callers = _mm_getcsr();
    SET_MODE_UNSEEN(kept), stall_for(0.1), SET_MODE_UNSEEN(callers);
}
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("mode_saver") / "mode_saver.so", SOURCE, "-shared", "-fPIC")


def test_without_a_patch_the_guard_fails_and_the_count_says_that_it_is_incomplete(path):
    library = ctypes.CDLL(path)
    library.start(False)
    with pytest.raises(AssertionError, match=r"a stall: .* in mode_saver\.so"), no_subnormals():
        library.infer_unpatched()
    with pytest.warns(RuntimeWarning, match="settings of its own"), count_subnormal_ops() as counted:
        library.infer_unpatched()
    assert counted.capped


@pytest.mark.filterwarnings("error")
def test_a_library_that_flushes_hides_nothing(path):
    library = ctypes.CDLL(path)
    library.start(True)
    with no_subnormals():
        library.infer()


@pytest.mark.parametrize("probe", [no_subnormals, count_subnormal_ops])
def test_openvino_gets_a_warning_however_short_the_block(probe):
    script = f"""
        import sys, pytest
        from layerlag.probes import {probe.__name__} as probe
        sys.modules["openvino"] = sys
        with pytest.warns(RuntimeWarning, match="OpenVINO is loaded"), probe():
            pass
    """
    run_script(script)


def test_openvino_that_started_in_a_block_runs_on_after_it(path):
    script = f"""
        import ctypes, sys
        from layerlag.probes import count_subnormal_ops
        library = ctypes.CDLL({path!r})
        with count_subnormal_ops():
            sys.modules["openvino"] = sys
            library.start(False)
        library.infer()
    """
    run_script(script)
