"""How a convolution is divided among work-items."""

from dataclasses import dataclass

from layerlag.kernels.conv.shape import ConvShape


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A work-item computes a tile of `filters` by `pixels` outputs. A depthwise tile has one filter."""

    work_group: int | None = None  # None leaves it to the driver
    filters: int = 1
    pixels: int = 1

    def __str__(self) -> str:
        return f"tile {self.filters}×{self.pixels}, work-group {self.work_group or 'by the driver'}"


# The values that the tuner tries.
WORK_GROUPS = (None, 16, 32, 64, 128, 256)
TILE_FILTERS = (1, 4, 8, 16, 32)
TILE_PIXELS = (1, 2, 4, 8)


def untuned_launch(shape: ConvShape) -> Launch:
    """A small tile that suits most devices, in work-groups of the driver's choice."""
    return Launch(filters=1 if shape.depthwise else 4, pixels=2)
