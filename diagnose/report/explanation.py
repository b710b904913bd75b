"""Why layers take the time that they do, subnormals apart."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Explanation:
    busy: bool = False
