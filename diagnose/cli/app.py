"""The `layerlag` program, and the one place that turns errors into exit codes."""

import io
import os
import signal
import sys
import traceback
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from layerlag.diagnose.base.wording import printable
from layerlag.kernels.errors import LayerlagError
from layerlag.kernels.text import ESCAPE

# Each is a module here with a function `command`.
VERBS = ("demo", "scan", "diagnose", "compare", "clean", "run", "replay", "machine", "bench", "report")


class _Interrupted(BaseException):
    """Unwinding removes temporary files and stops the workers."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ESCAPE)
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, _interrupt)
    try:
        _build_app(sys.argv[1:2])(prog_name="layerlag")
    except _Interrupted as interruption:
        print("Interrupted before the work was finished.", file=sys.stderr)
        sys.exit(128 + interruption.args[0])
    except LayerlagError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    except MemoryError:
        _fail("Out of memory. Try a smaller input or a larger machine.")
    except Exception as error:
        # Exit 1 means a finding, so a fault of ours must not end that way.
        _fail(f"Unexpected {type(error).__name__}: {error}\nSet LAYERLAG_DEBUG=1 to see where it came from.")


def _interrupt(number: int, _frame: object) -> NoReturn:
    raise _Interrupted(number)


def _build_app(first_argument: list[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_layerlag)
    # Importing only the verb that was asked for keeps the others' libraries out of its start-up.
    for verb in [verb for verb in VERBS if verb in first_argument] or VERBS:
        app.command(verb)(import_module(f"{__package__}.{verb}").command)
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
    """Find the layers that make a checkpoint slow on a CPU, the tensors that cause it, and the fix."""


def _fail(message: str) -> NoReturn:
    if os.environ.get("LAYERLAG_DEBUG"):
        traceback.print_exc()
    print("error:", "\n".join(printable(line) for line in message.split("\n")), file=sys.stderr)
    sys.exit(2)
