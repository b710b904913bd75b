"""The options that say what a model runs on, shared by the commands that run one."""

from pathlib import Path
from typing import Annotated, Any

import typer

from layerlag.diagnose.inputs.options import ImageOptions, parse_factors, parse_lengths


def _option(flag: str, metavar: str, text: str, panel: str = "Images") -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


InputOption = Annotated[
    list[str] | None,
    _option(
        "--input",
        "[NAME=]FILE",
        "An array (.npy, .npz, .params), an image or a folder. Repeatable.",
        "Inputs",
    ),
]
ShapeOption = Annotated[
    list[str] | None, _option("--shape", "[NAME=]1,3,112,112", "An input's shape. Repeatable.", "Inputs")
]
GraphOption = Annotated[
    Path | None,
    _option("--graph", "FILE", "The MXNet symbol or Caffe prototxt, if it isn't found.", "Inputs"),
]
StateOption = Annotated[
    list[str] | None,
    _option("--state", "OUTPUT=INPUT", "Feed this output back to that input. Repeatable.", "Inputs"),
]
StepsOption = Annotated[
    int | None, _option("--steps", "N", "How many calls to follow the state for.", "Inputs")
]
ResizeOption = Annotated[str | None, _option("--resize", "HxW", "The size to give images.")]
LayoutOption = Annotated[
    str | None, _option("--layout", "nchw|nhwc", "The model's layout, if it is not clear.")
]
MeanOption = Annotated[str | None, _option("--mean", "X[,X,X]", "Subtracted from pixels of 0 to 255.")]
ScaleOption = Annotated[str | None, _option("--scale", "X[,X,X]", "Multiplies them after that, as in 1/255.")]
BgrOption = Annotated[
    bool, typer.Option("--bgr", help="Put the channels in BGR order.", rich_help_panel="Images")
]


def image_options(
    resize: str | None, layout: str | None, mean: str | None, scale: str | None, bgr: bool
) -> ImageOptions:
    lengths: Any = parse_lengths(resize, "--resize", "112x112") if resize is not None else None
    return ImageOptions(
        resize=lengths * 2 if lengths and len(lengths) == 1 else lengths,
        layout=layout,
        mean=parse_factors(mean, "--mean") if mean is not None else None,
        scale=parse_factors(scale, "--scale") if scale is not None else None,
        bgr=bgr,
    )
