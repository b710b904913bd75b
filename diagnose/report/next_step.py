"""A layerlag command that a report suggests, held as data. Only this file turns one into text."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

_IRREGULAR_FLAGS = {"output": "-o", "inputs": "--input"}


@dataclass(frozen=True)
class NextStep:
    """`str(step)` is a shell command, or a line of Python if the model is a torch module in memory."""

    verb: str  # the command's name, such as "clean"
    model: str | None  # a path or a hub name; None for a torch module in memory
    # The keys are the keyword arguments of the command's Python function. A list repeats the flag, a tuple is
    # one comma-separated value, and True is a flag without a value. None, False and [] are left out.
    options: Mapping[str, Any] = field(default_factory=dict)

    def with_options(self, **options: Any) -> "NextStep":
        """Return a copy in which these options are added or replaced."""
        return replace(self, options={**self.options, **options})

    def __str__(self) -> str:
        options = {
            name: value
            for name, value in self.options.items()
            if value is not None and value is not False and value != []
        }
        if self.model is None:
            return _python_call(self.verb, options)
        return _command_line(self.verb, self.model, options)


def _command_line(verb: str, model: str, options: Mapping[str, Any]) -> str:
    # Without the "./", a path that starts with "-" would be taken for an option.
    words = ["layerlag", verb, f"./{model}" if model.startswith("-") else model]
    for name, value in options.items():
        flag = _IRREGULAR_FLAGS.get(name, f"--{name.replace('_', '-')}")
        for item in value if isinstance(value, list) else [value]:
            text = ",".join(map(str, item)) if isinstance(item, tuple) else str(item)
            words += [flag] if item is True else [flag, text]
    return shlex.join(words)


def _python_call(verb: str, options: Mapping[str, Any]) -> str:
    """Format a call in which the words `module` and `inputs` stand for the user's own variables."""
    arguments = ["module", *([repr(options["output"])] if "output" in options else []), "inputs"]
    for name, value in options.items():
        if name not in ("output", "inputs"):
            arguments.append(f"{name}={value[0] if isinstance(value, list) and len(value) == 1 else value!r}")
    return f"layerlag.diagnose.{verb}({', '.join(arguments)})"
