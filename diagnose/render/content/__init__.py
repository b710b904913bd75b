"""Turns each command's report into blocks: the sentences, tables and charts to show, in order.

With `full` false, the blocks are a summary for one screen or a pull request. With `full` true, they hold
every detail, for `--all` and for the HTML page.
"""

from collections.abc import Iterable, Iterator
from importlib import import_module

from layerlag.diagnose.render.blocks import Block, Section
from layerlag.diagnose.report.base import Report

# A command's function `<command>_blocks` is in <command>.py, unless this table names another module.
_MODULES = {"optimize": "clean", "bench": "machine"} | dict.fromkeys(
    ("compare", "demo", "replay"), "diagnose"
)


def report_blocks(report: Report, full: bool) -> list[Block]:
    """Return the non-empty blocks. Only this command's module is imported, to keep start-up fast."""
    module = import_module(f"{__name__}.{_MODULES.get(report.command, report.command)}")
    return list(_without_empty(getattr(module, f"{report.command}_blocks")(report, full)))


def _without_empty(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, Section):
            if contents := list(_without_empty(block.blocks)):
                yield block._replace(blocks=contents)
        elif getattr(block, "rows", True):
            yield block
