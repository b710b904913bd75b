"""Recorded on a 2.0 GHz Intel Xeon (Skylake, AVX-512), on one thread, with onnxruntime 1.32 and torch 2.14.

record.json has each case's stalls at 16 lanes, and its time as it is and flushed. instructions.csv has single
instructions (float32 bits in hex), and whether each was timed as stalling. machine.json is the saved profile.
operators.json has the real models' optimised nodes: operator, input shapes, output shapes, and microseconds,
of which about 10 are the profiler's.
"""

import csv
import json
from pathlib import Path

FOLDER = Path(__file__).parent
RECORD = json.loads((FOLDER / "record.json").read_text())
INSTRUCTIONS = list(csv.DictReader((FOLDER / "instructions.csv").read_text().splitlines()))
