"""`--module`, which makes MODEL the weights of a PyTorch module."""

from pathlib import Path
from typing import Annotated

import typer

from layerlag.kernels.errors import LayerlagError

ModuleOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE:FACTORY",
        help="Build a PyTorch module by running package.file:factory, and load MODEL into it.",
    ),
]
BackwardOption = Annotated[
    bool, typer.Option("--backward", help="Count a training step of the --module: forward and backward.")
]


def check_one_graph(module: str | None, graph: Path | None) -> None:
    if module is not None and graph is not None:
        raise LayerlagError("--module and --graph each say what the model's graph is. Give one of them.")
