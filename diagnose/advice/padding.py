"""Counts the padding in a batch from its mask or lengths, and times the batch without that padding.

For that timing, the rows are sorted into buckets of similar length, and each bucket runs as its own batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerlag.diagnose.advice.observations import experiment_of, flushing_remark
from layerlag.diagnose.base.wording import duration, percent, times
from layerlag.diagnose.engines.protocol import CannotRun, Instance
from layerlag.diagnose.experiments.agreement import require_agreement
from layerlag.diagnose.experiments.loaded_model import LoadedModel, LocalModel, Outputs
from layerlag.diagnose.experiments.timing import Budget, Flushing, Speedup, compare_for_advice
from layerlag.diagnose.inputs.samples import role_of
from layerlag.diagnose.model.values import Feeds, InputSpec
from layerlag.diagnose.report.base import Finding
from layerlag.diagnose.report.explanation import LEAST_SPEEDUP, PaddingWaste

# Padding gets a finding if it is at least this fraction of the batch's positions.
NOTABLE = 0.15
# Rows within this ratio of each other's length still run as one batch.
_BUCKET = 1.25


@dataclass(frozen=True)
class PaddedBatch:
    marker: str  # the input that marks the padding
    width: int
    lengths: Sequence[int]
    on_the_left: bool = False

    @property
    def share(self) -> float:
        return 1 - sum(self.lengths) / (self.width * len(self.lengths))

    def waste(self, seconds: float) -> PaddingWaste:
        positions = self.width * len(self.lengths)
        return PaddingWaste(
            input=self.marker,
            positions=positions,
            padded=positions - sum(self.lengths),
            projected_seconds=self.share * seconds,
        )

    def buckets(self) -> list[list[int]]:
        """The rows in groups of similar length, with the longest first."""
        found: list[list[int]] = []
        for row in sorted(range(len(self.lengths)), key=lambda row: -self.lengths[row]):
            if not found or self.lengths[found[-1][0]] > _BUCKET * self.lengths[row]:
                found.append([])
            found[-1].append(row)
        return found

    def positions(self, length: int, width: int) -> slice:
        """Where a row of `length` lies among `width` positions."""
        return slice(width - length, width) if self.on_the_left else slice(length)

    def cut(self, value: np.ndarray, rows: Sequence[int]) -> np.ndarray:
        """These rows of a batched input, padded only to the length of the first, which is the longest."""
        if value.shape[:1] != (len(self.lengths),):
            return value
        if self.width not in (value := value[list(rows)]).shape[1:]:
            return value
        kept = range(self.width)[self.positions(self.lengths[rows[0]], self.width)]
        return value.take(kept, value.shape.index(self.width, 1))


def padded_batch(feeds: Feeds) -> PaddedBatch | None:
    for name, value in feeds.items():
        role = role_of(InputSpec(name, value.dtype, value.shape))
        if role == "mask" and value.ndim == 2 and value.size and np.isin(value, (0, 1)).all():
            batch = _from_mask(name, value != 0)
        elif role == "length" and value.ndim == 1 and value.size > 1 and value.dtype.kind in "iu":
            width = int(value.max())
            fits = any(x.shape[:1] == value.shape and width in x.shape[1:] for x in feeds.values())
            batch = PaddedBatch(name, width, value.tolist()) if fits and value.min() > 0 else None
        else:
            continue
        if batch and batch.share:
            return batch
    return None


def _from_mask(name: str, marked: np.ndarray) -> PaddedBatch | None:
    """The batch that a mask describes, or None unless the padding is all at one end of the rows.

    Padding is marked by 0, or by 1 if the mask's name contains "pad". The result is also None for a causal
    (triangular) mask, and if a row is all padding.
    """
    kept = ~marked if "pad" in name.lower() else marked
    lengths, width = kept.sum(axis=1), kept.shape[1]
    leading = np.arange(width) < lengths[:, None]
    is_causal = len(lengths) == width > 2 and np.array_equal(np.sort(lengths), np.arange(1, width + 1))
    for on_the_left, pattern in ((False, leading), (True, leading[:, ::-1])):
        if lengths.all() and not is_causal and np.array_equal(kept, pattern):
            return PaddedBatch(name, width, lengths.tolist(), on_the_left)
    return None


class _InBuckets(LoadedModel):
    """Runs a padded batch as several batches of rows with similar lengths."""

    def __init__(self, model: LoadedModel, batch: PaddedBatch, feeds: Feeds) -> None:
        self._model, self._batch = model, batch
        self._buckets = [
            (rows, {name: batch.cut(x, rows) for name, x in feeds.items()}) for rows in batch.buckets()
        ]

    def seconds(self, feeds: Feeds, flush: bool) -> float:
        return sum(self._model.seconds(part, flush) for _, part in self._buckets)

    def outputs(self, feeds: Feeds) -> Outputs:
        """The whole batch's outputs, with each row's unpadded positions replaced by those from its bucket."""
        batch, outputs = self._batch, self._model.outputs(feeds)
        for rows, part in self._buckets:
            for whole, piece in zip(outputs, self._model.outputs(part), strict=True):
                if np.shape(whole)[:1] != (len(batch.lengths),) or np.ndim(piece) != whole.ndim:
                    raise CannotRun("an output doesn't have one row for each item of the batch")
                for at, row in enumerate(rows):
                    target, source = self._without_padding(
                        whole[row, ...], piece[at, ...], batch.lengths[row]
                    )
                    target[...] = source
        return outputs

    def _without_padding(
        self, whole: np.ndarray, piece: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Views of a row's output in the batch and in its bucket. Axes that differ are cut to `length`."""
        axes = list(zip(whole.shape, piece.shape, strict=True))
        if any(a != b and (a != self._batch.width or b < length) for a, b in axes):
            raise CannotRun("the outputs' shapes depend on the padding")
        ours, theirs = (
            [
                self._batch.positions(length, pair[side]) if pair[0] != pair[1] else slice(None)
                for pair in axes
            ]
            for side in (0, 1)
        )
        return whole[*ours, ...], piece[*theirs, ...]


def time_unpadded(instance: Instance, feeds: Feeds, batch: PaddedBatch, flushing: Flushing) -> Speedup:
    """Times the batch against its buckets. Raises CannotRun unless each row gives the same outputs."""
    whole = LocalModel.of(instance)
    require_agreement(
        whole, buckets := _InBuckets(whole, batch, feeds), feeds, change="running without the padding"
    )
    budget = Budget(LEAST_SPEEDUP, least_seconds=0.0, most_seconds=1.0)
    return compare_for_advice(whole, buckets, feeds, budget, flushing)


def padding_finding(batch: PaddedBatch, engine: str, timed: Speedup | str) -> Finding:
    """Builds the finding. `timed` compares the batch with its buckets, or says why they were not timed."""
    gain, result = None, f"The gain from removing it is unknown: {timed}."
    if isinstance(timed, Speedup):
        ratio, timings = timed.ratio, timed.timings
        gain = ratio.value if ratio.low > 1 and ratio.value >= LEAST_SPEEDUP else None
        figures = f"{duration(timings.seconds('before'))} to {duration(timings.seconds('after'))}"
        outcome = f"made it {times(gain)} faster" if gain else "showed no clear gain"
        result = f"Batches of similar length {outcome} ({figures}, measured in {engine})."
        result += flushing_remark(experiment_of("padding", "", timed, None))
    lengths = " to ".join(map(str, sorted({min(batch.lengths), max(batch.lengths)})))
    return Finding(
        kind="runtime",
        code="padding",
        severity="advice" if gain else "note",
        headline=f"{percent(batch.share)} of the batch is padding",
        message=f"{percent(batch.share)} of the batch is padding: {batch.marker} shows {lengths} "
        f"of {batch.width:,} positions in use. {result}",
        fix="Batch inputs of similar length, and pad each batch only to its longest." if gain else None,
        speedup=gain,
    )
