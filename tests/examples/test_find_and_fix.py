from pathlib import Path

from support.scripts import run_script

EXAMPLE = Path(__file__).parents[2] / "examples" / "find_and_fix.py"


def test_find_and_fix():
    lines = run_script(EXAMPLE.read_text()).stdout.splitlines()
    assert lines[1] == "slopes, channels [0, 1, 2, 3]: prelu -> conv"
    assert lines[2].startswith("Zeroed 4 values in 1 tensor")
    assert lines[3] == "No arithmetic meets a subnormal."
