"""Reports that the first release wrote for generated models, with their long lists cut short.

They stand for files that users keep: never regenerate them, as later releases must open them as they are.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "diagnose" / "report" / "schema1"
COMMANDS = ("bench", "clean", "compare", "demo", "diagnose", "machine", "replay", "scan")
HOSTILE = "<script>alert(1)</script>[/bold]\"'><img src=x>{{7*7}}\x1b[31m"
_FIXED_WORDS = {
    *("command", "kind", "severity", "basis", "mode", "bound", "pattern", "scope"),
    *("weights", "activations", "follows", "dtype", "format"),
}


def saved(command):
    return json.loads((FOLDER / f"{command}.json").read_text(encoding="utf-8"))


def write(report, folder):
    (folder / "report.json").write_text(json.dumps(report))
    return folder / "report.json"


def with_hostile_text(value, key=None):
    """The report with markup after every string that a user's file could have supplied."""
    if isinstance(value, dict):
        return {name: with_hostile_text(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_hostile_text(item, key) for item in value]
    return value + HOSTILE if isinstance(value, str) and key not in _FIXED_WORDS else value


def with_layers(count):
    """A diagnosis of `count` layers, in which layer 7 is the slowest."""
    report = saved("diagnose")
    layer, point = report["layers"][0], report["explanation"]["roofline"][0]
    times = {f"layer{index}": 1.0 if index == 7 else (index % 89 + 1) * 1e-5 for index in range(count)}
    report["layers"] = [
        {**layer, "name": name, "seconds": time, "replays": []} for name, time in times.items()
    ]
    report["explanation"]["roofline"] = [
        {**point, "layer": name, "seconds": time} for name, time in times.items()
    ]
    return report
