"""How far `optimize` may move an output."""

from dataclasses import dataclass

# Reordered float32 sums stay well within the first. Quantization noise is about a fifth of the second.
EXACT, LOSSY = 1e-4, 0.05


@dataclass(frozen=True)
class Tolerance:
    exact: float
    lossy: float | None = None  # once a rewrite has changed precision, where that is allowed

    def limit(self, lossy: bool) -> float:
        return self.lossy if lossy and self.lossy is not None else self.exact


def tolerance_for(asked: float | None, change_precision: bool) -> Tolerance:
    exact, lossy = (EXACT, LOSSY) if asked is None else (asked, asked)
    return Tolerance(exact, lossy if change_precision else None)
