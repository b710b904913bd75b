"""onnx-ir, imported at the first edit, and without sympy until a symbolic shape needs that.

sympy would add 0.3 s and 33 MB to every diagnosis that tries a rewrite.
"""

import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any


class _DeferredSympy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if sys.modules.get("sympy") is not self:
            return getattr(import_module("sympy"), name)
        if name.startswith("__"):
            raise AttributeError(name)
        # While it loads, onnx-ir only puts some of sympy's functions in a table.
        return lambda *args, **kwargs: getattr(self, name)(*args, **kwargs)


@cache
def ir() -> ModuleType:
    stand_in = _DeferredSympy("sympy")
    sys.modules.setdefault("sympy", stand_in)
    try:
        return import_module("onnx_ir")
    finally:
        if sys.modules["sympy"] is stand_in:
            del sys.modules["sympy"]
