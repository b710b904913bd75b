"""How a convolution is divided among work-items."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A work-item computes a tile of `filters` by `pixels` outputs. A depthwise one ignores `filters`."""

    work_group: int | None = None  # None leaves it to the driver
    filters: int = 4
    pixels: int = 2


# The values that the tuner tries.
WORK_GROUPS = (None, 16, 32, 64, 128, 256)
TILE_FILTERS = (4, 8, 16, 32)
TILE_PIXELS = (1, 2, 4, 8)


# A small tile that any device has the registers for, in work-groups of the driver's choice.
UNTUNED = Launch()
