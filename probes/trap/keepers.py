"""Libraries that save the FP mode when they start, and load it again for each piece of work.

One that started outside a tally runs masked. The trap's ticks catch any such library, but only in work
that lasts a few milliseconds. One that started inside a tally runs armed, and still traps after it ends.
"""

import sys

_KEEPERS = {"openvino": "OpenVINO"}


def loaded_keeper() -> str | None:
    return next((name for module, name in _KEEPERS.items() if module in sys.modules), None)


def keeper_doubt() -> str | None:
    """Why a tally that opens now may miss some, as a clause."""
    name = loaded_keeper()
    return name and (
        f"{name} is loaded, and runs in the FP mode that it started in, which hides its work. "
        "`layerlag run` can count it"
    )
