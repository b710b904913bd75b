"""A table as lines, with one for each row."""

from layerlag.diagnose.base.wording import printable
from layerlag.diagnose.render.outline.blocks import Table
from layerlag.diagnose.render.terminal.fitting import columns, shortened, shortened_alike

_GAP = 2
_NARROWEST = 6


def table_lines(table: Table, width: int | None) -> list[str]:
    """The headings first. With no `width`, every column is kept and every name is whole."""
    cells = {
        index: [printable(text) for text in (heading.removeprefix(">"), *(row[index] for row in table.rows))]
        for index, heading in enumerate(table.headings)
    }
    widths = {index: max(map(columns, column)) for index, column in cells.items()}
    if width is not None:
        widths = _narrowed(table, widths, width)
    padded = []
    for index, room in widths.items():
        heading, *rest = cells[index]
        texts = [shortened(heading, room), *shortened_alike(rest, room)]
        used = max(map(columns, texts))
        pads = [" " * (used - columns(text)) for text in texts]
        right = table.headings[index].startswith(">")
        padded.append([pad + text if right else text + pad for text, pad in zip(texts, pads, strict=True)])
    return [(" " * _GAP).join(row).rstrip() for row in zip(*padded, strict=True)]


def _narrowed(table: Table, widths: dict[int, int], width: int) -> dict[int, int]:
    """Spare columns go first, and then the widest names lose a character at a time. Figures stay whole."""

    def excess() -> int:
        return sum(widths.values()) + _GAP * (len(widths) - 1) - width

    for spare in table.spare:
        if excess() > 0:
            widths = {index: room for index, room in widths.items() if table.headings[index] != spare}
    names = [index for index in widths if not table.headings[index].startswith(">")]
    widths |= {index: min(widths[index], width) for index in names}
    while names and excess() > 0 and widths[widest := max(names, key=widths.__getitem__)] > _NARROWEST:
        widths[widest] -= 1
    return widths
