"""ONNX's padding attributes as plain numbers."""

from collections.abc import Mapping, Sequence
from typing import Any


def explicit_pads(
    options: Mapping[str, Any],
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """The padding before each spatial axis, then after each, for a Conv node with these attributes."""
    rule = options.get("auto_pad", b"NOTSET")
    if not rule.startswith(b"SAME"):
        return options.get("pads", [0] * 2 * len(size))
    totals = [
        max((extent - 1) // step * step + (taps - 1) * gap + 1 - extent, 0)
        for extent, taps, step, gap in zip(size, kernel, stride, dilation, strict=True)
    ]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if rule == b"SAME_UPPER" else larger + smaller
