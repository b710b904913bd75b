"""Extends typer, so that commands can share groups of flags and --help lists the flags in sections."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import Field, field, fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

_SECTIONS = (
    "Arguments",
    "Options",
    "Inputs",
    "Images",
    "Model",
    "Deployment",
    "Regression check",
    "Evidence",
    "Output",
)
REQUIRED = Parameter.empty  # the default of a flag that must be given


def flag(usage: str, text: str, section: str = "Options", default: Any = None, **limits: int) -> Any:
    """Declare an option, as the default of a command's parameter or of a field in a dataclass of flags.

    `usage` is the flag and the name of its value, as in "--steps N". A flag without a value is a switch.
    `text` is its help, and `section` is its heading in --help. `limits` are typer's `min` and `max`.
    """
    names, _, value = usage.partition(" ")
    settings: dict[str, Any] = {"metavar": value or None, "help": text, "rich_help_panel": section, **limits}
    option = typer.Option(*names.split(","), **settings)
    return field(default=default if value else False, metadata={"option": option})


SHAPE = flag("--shape [NAME=]1,3,112,112", "The shape of a random input. Repeatable.", "Inputs")
GRAPH = flag("--graph FILE", "The MXNet symbol or Caffe prototxt, if it isn't found.", "Model")


def for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` in a function whose signature typer understands.

    A parameter that is a dataclass becomes one flag for each of its fields.
    """
    own = signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    parameters = []
    for each in own:
        if each.name in groups:
            parameters += [_parameter(item.name, item.type, item) for item in fields(groups[each.name])]
        elif isinstance(each.default, Field):
            parameters.append(_parameter(each.name, each.annotation, each.default))
        else:
            parameters.append(each.replace(kind=Parameter.KEYWORD_ONLY))

    def wrapper(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{item.name: given.pop(item.name) for item in fields(group)})
        command(**given)

    wrapper.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _parameter(name: str, kind: Any, declared: Field[Any]) -> Parameter:
    annotation = Annotated[kind, declared.metadata["option"]]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=declared.default, annotation=annotation)


class SectionedCommand(TyperCommand):
    """Prints plain help in sections. typer's own sections need Rich, which is slow to import."""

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
