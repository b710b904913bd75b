"""The list of layerlag's subcommands (verbs), and the argument parser that runs one of them."""

import inspect
import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from layerlag.diagnose.base.libraries import garbage_collection_paused
from layerlag.diagnose.cli.flags import SectionedCommand, for_typer
from layerlag.kernels.text import ESCAPE

# For each command: the module in this folder that defines `<command>_command`, and its line in --help.
VERBS = {
    "diagnose": ("model_commands", "Find a model's slow layers, their causes and the fixes."),
    "clean": ("model_commands", "Copy a model without the tiny values that slow it."),
    "optimize": ("model_commands", "Write a faster ONNX model, and check that its outputs agree."),
    "compare": ("model_commands", "Show how a slow checkpoint differs from a fast one."),
    "scan": ("file_commands", "Count the subnormals that files store, without running them."),
    "run": ("run", "Count the subnormal operations of any program."),
    "report": ("file_commands", "Show a saved report again, or convert it to another format."),
    "demo": ("model_commands", "Compare, diagnose and clean a generated pair of models."),
    "replay": ("model_commands", "Run one convolution with and without its subnormals."),
    "machine": ("machine_commands", "Measure this CPU's peak speed, and what subnormals cost on it."),
    "bench": ("machine_commands", "Benchmark and tune layerlag's convolution kernels."),
}


def run_verb() -> None:
    """Run the command that `sys.argv` names. It ends with SystemExit, unless the command raises an error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ESCAPE)
    verb = next((word for word in sys.argv[1:] if word != "--"), "")
    with garbage_collection_paused():
        program = typer.main.get_command(_build_app(verb))
    program(prog_name="layerlag")


def _build_app(wanted: str) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_layerlag)
    # Only the wanted command is imported, so that it doesn't wait for the libraries that the others need.
    for verb, (module, summary) in VERBS.items():
        if verb == wanted:
            command = getattr(import_module(f"{__package__}.{module}"), f"{verb}_command")
            text = f"{summary}\n\n{inspect.getdoc(command) or ''}"
            app.command(verb, cls=SectionedCommand, help=text, short_help=summary)(for_typer(command))
        else:
            app.command(verb, short_help=summary)(lambda: None)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"layerlag {version('layerlag')}")
        raise typer.Exit


def _layerlag(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find what makes a neural network slow on a CPU, and write a faster model.

    A common cause is subnormals: floating-point numbers so close to zero (below 1.2e-38 in float32) that many
    Intel CPUs take far longer to compute with them. Start with `layerlag diagnose MODEL` or `layerlag demo`.
    """
