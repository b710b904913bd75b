"""Finds the import during which the FP mode changed, without taking part in any import."""

import sys
from contextlib import suppress
from types import FrameType

from layerlag.kernels.fpmode import get_flush


class ImportTrail:
    """A finder that finds nothing. It is asked as each import starts, and looks at the mode then."""

    def __init__(self) -> None:
        self._mode = get_flush()
        self._latest: list[str] = []
        self._suspects: list[str] = []

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._look()
        self._latest = [*_modules_loading(sys._getframe()), name]

    def take(self) -> list[str]:
        """The nested imports that began last before the mode changed, outermost first. Starts afresh."""
        self._look()
        suspects, self._suspects, self._latest = self._suspects, [], []
        return suspects

    def _look(self) -> None:
        if (mode := get_flush()) != self._mode:
            self._mode, self._suspects = mode, self._latest


def _modules_loading(frame: FrameType | None) -> list[str]:
    """The modules whose top level is running, inside whatever pytest last called."""
    names: list[str] = []
    while frame and not (name := str(frame.f_globals.get("__name__"))).startswith("pluggy"):
        if frame.f_code.co_name == "<module>":
            names.insert(0, name)
        frame = frame.f_back
    return names
