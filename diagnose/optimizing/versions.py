"""A graph on its way from the original, with the rewrites that led to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from layerlag.diagnose.model.graph import Graph
from layerlag.diagnose.report.optimization import KeptRewrite


@dataclass(frozen=True, eq=False)
class Version:
    graph: Graph
    parent: "Version | None" = None
    rewrite: KeptRewrite | None = None  # that made it of its parent

    def history(self) -> Iterator["Version"]:
        """From the first version to this one."""
        yield from self.parent.history() if self.parent else ()
        yield self

    @property
    def rewrites(self) -> list[KeptRewrite]:
        return [version.rewrite for version in self.history() if version.rewrite]

    @property
    def is_lossy(self) -> bool:
        return any(rewrite.changes_precision for rewrite in self.rewrites)

    def since(self, earlier: "Version") -> list[KeptRewrite]:
        return self.rewrites[len(earlier.rewrites) :]

    def credited(self, speedup: float | None, timed_with: Sequence[str]) -> "Version":
        assert self.rewrite
        return replace(self, rewrite=replace(self.rewrite, speedup=speedup, timed_with=list(timed_with)))
