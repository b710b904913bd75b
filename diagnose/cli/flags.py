"""Declares a flag once for every command that takes it, and lists flags in sections."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Any, cast

import typer
from typer.core import TyperCommand

_SECTIONS = ("Arguments", "Options", "Inputs", "Images", "Model", "Deployment", "Gate", "Evidence", "Output")


def flag(usage: str, text: str, section: str = "Options") -> Any:
    """`usage` is the flag, followed by the name of its value if it takes one."""
    name, _, value = usage.partition(" ")
    return typer.Option(name, metavar=value or None, help=text, rich_help_panel=section)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """For typer. A parameter that is a dataclass becomes one flag for each of its fields."""
    own = signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    flat = [each.replace(kind=Parameter.KEYWORD_ONLY) for item in own for each in _flattened(item)]

    def grouped(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{entry.name: given.pop(entry.name) for entry in fields(group)})
        command(**given)

    grouped.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {each.name: each.annotation for each in flat}
    return grouped


def _flattened(parameter: Parameter) -> list[Parameter]:
    if not is_dataclass(parameter.annotation):
        return [parameter]
    return list(signature(cast(type, parameter.annotation)).parameters.values())


class SectionedCommand(TyperCommand):
    """typer has sections only in its boxed help, which is slow to import and cramped at 80 columns."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [
            "[OPTIONS]",
            *(each.metavar or "" for each in self.params if each.param_type_name == "argument"),
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict[str, list[Any]](list)
        for each in self.get_params(ctx):
            if each.param_type_name == "argument":
                sections["Arguments"].append((each.metavar, getattr(each, "help", None) or ""))
            else:
                sections[getattr(each, "rich_help_panel", None) or "Options"].append(
                    each.get_help_record(ctx)
                )
        for title in sorted(sections, key=_SECTIONS.index):
            with formatter.section(title):
                formatter.write_dl(sections[title])
