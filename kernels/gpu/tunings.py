"""Launch sizes for the GPU kernels, and the JSON file that caches or exports the autotuner's choices."""

import fcntl
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from layerlag.kernels.atomic import write_atomically
from layerlag.kernels.cache import cache_folder
from layerlag.kernels.conv.operands import ConvShape
from layerlag.kernels.errors import LayerlagError

# Increase this when a change to the kernels makes stored tunings useless.
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How a convolution is divided among work-items.

    Each work-item computes a tile of `filters` by `pixels` outputs. The depthwise kernel ignores `filters`.
    """

    work_group: int | None = None  # work-items in a group; None picks a size to suit the layer and device
    filters: int = 4
    pixels: int = 2


# The values that the tuner tries.
WORK_GROUPS = (None, 16, 32, 64, 128, 256)
TILE_FILTERS = (4, 8, 16, 32)
TILE_PIXELS = (1, 2, 4, 8)


# The default launch. Its tile is small enough for any device's registers.
UNTUNED = Launch()


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The fastest launch that the tuner found for one shape on one device, and its time."""

    device: str
    shape: ConvShape
    launch: Launch
    seconds: float

    def __post_init__(self) -> None:
        # The tile sizes are pasted into kernel source, so accept only values that the tuner itself tries.
        launch = self.launch
        tiled = launch.filters in TILE_FILTERS and launch.pixels in TILE_PIXELS
        if not (tiled and launch.work_group in WORK_GROUPS and 0 <= self.seconds < math.inf):
            raise ValueError(self)


def cache_file() -> Path:
    return cache_folder() / f"tunings-v{VERSION}.json"


def cached_tunings() -> list[Tuning]:
    """Return the cached tunings, or none if the cache is missing or damaged."""
    try:
        return read_tunings(cache_file())
    except (OSError, LayerlagError):
        return []


def save_tunings(tunings: Iterable[Tuning], *, keep_faster: bool = False) -> None:
    """Add tunings to the cache. Each replaces any for the same device and shape.

    With `keep_faster`, a cached tuning is replaced only by a faster one.
    """
    path = cache_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        known = {(tuning.device, tuning.shape): tuning for tuning in cached_tunings()}
        for tuning in tunings:
            cached = known.get((tuning.device, tuning.shape))
            if not (keep_faster and cached and cached.seconds <= tuning.seconds):
                known[tuning.device, tuning.shape] = tuning
        write_atomically(path, tunings_to_json(known.values()))


def nearest(tunings: Iterable[Tuning], device: str, shape: ConvShape) -> Tuning | None:
    """Return the tuning with the most similar shape, for this device and kernel (depthwise or dense)."""

    def distance(tuning: Tuning) -> tuple[float, bool]:
        return math.dist(_log_sizes(tuning.shape), _log_sizes(shape)), tuning.shape != shape

    usable = (t for t in tunings if t.device == device and t.shape.depthwise == shape.depthwise)
    return min(usable, key=distance, default=None)


def tunings_to_json(tunings: Iterable[Tuning]) -> str:
    content = {"version": VERSION, "tunings": [asdict(tuning) for tuning in tunings]}
    return json.dumps(content, indent=1) + "\n"


def read_tunings(path: Path) -> list[Tuning]:
    step = "Write one with `layerlag bench tune --export-tuning FILE`."
    try:
        content = json.loads(path.read_bytes())
        if (version := content["version"]) == VERSION:
            tunings = msgspec.convert(content["tunings"], list[Tuning])
            # Writing the tunings must give the same JSON. Otherwise a misspelt key would be ignored.
            if json.loads(tunings_to_json(tunings)) != content:
                raise ValueError
            return tunings
    except (ValueError, LookupError, TypeError, msgspec.ValidationError, RecursionError, LayerlagError):
        raise LayerlagError(f"{path} is not a tuning file, or is damaged. {step}") from None
    raise LayerlagError(f"{path} has tuning version {version}, and this layerlag reads {VERSION}. {step}")


def _log_sizes(shape: ConvShape) -> list[float]:
    sizes = (
        shape.batch * math.prod(shape.out_size),
        shape.channels // shape.groups,
        shape.filters // shape.groups,
        shape.groups,
        math.prod(shape.kernel),
        math.prod(shape.stride),
    )
    return [math.log2(size) for size in sizes]
