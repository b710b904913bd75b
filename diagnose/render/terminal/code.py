"""Code as lines that can be pasted. The shell and Python both continue a line after a backslash."""

import re
from collections.abc import Iterator

from layerlag.diagnose.base.wording import printable
from layerlag.diagnose.render.terminal.fitting import columns, filled

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+"""
# A flag stays with its value, and a comment with the word before it.
_UNBROKEN = re.compile(rf"(?:(--?[a-z][\w-]* )(?!-))?({_WORD}(?: +#.*)?)")
_LONG_COMMENT = re.compile(r"^# .*(?:\n# .*)+", re.MULTILINE)
_HANG = "  "


def code_lines(code: str, width: int, margin: int) -> Iterator[str]:
    """No word is ever cut. One that is too long for the margin starts further left, and may overflow."""
    code = _LONG_COMMENT.sub(lambda comment: comment[0].replace("\n#", ""), code)
    for line in map(printable, code.split("\n")):
        text = line.strip()
        indent = " " * (margin + len(line) - len(line.lstrip()))
        room = width - len(indent)
        if columns(text) <= room:
            yield (indent + text).rstrip()
        elif text.startswith("# "):
            yield from (f"{indent}# {part}" for part in filled(text[2:].split(), room - 2))
        else:
            yield from _continued(text, indent, width)


def _continued(text: str, indent: str, width: int) -> Iterator[str]:
    room = width - len(indent) - len(" \\")
    words = []
    for flag, value in _UNBROKEN.findall(text):
        apart = flag and columns(flag + value) > room - len(_HANG)
        words += [flag.strip(), value] if apart else [flag + value]
    first, *rest = filled(words, room, room - len(_HANG))
    yield indent + first + " \\" * bool(rest)
    for number, part in enumerate(rest, 1):
        part += " \\" * (number < len(rest))
        yield (indent + _HANG)[: max(width - columns(part), 0)] + part
