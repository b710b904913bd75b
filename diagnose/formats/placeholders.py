"""What a failed download leaves in place of a file."""

import re
from pathlib import Path

from layerlag.diagnose.formats.reader import ascii_of
from layerlag.kernels.errors import LayerlagError

_PLACEHOLDERS = (
    (r"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull`."),
    (r"(\.\./)*(\.git)?/annex/objects/", "a git-annex pointer, not the file itself. Run `git annex get`."),
    (
        r"\s*<(!doctype|html|head|body|\?xml|!--)",
        "an HTML or XML page, such as a server's error page. Download the raw file again.",
    ),
)


class PlaceholderError(LayerlagError):
    pass


def check_not_placeholder(path: Path, head: bytes) -> None:
    if not head:
        raise PlaceholderError(f"{path} is empty. Download or export it again.")
    text = ascii_of(head)
    for pattern, what in _PLACEHOLDERS:
        if re.match(pattern, text, re.IGNORECASE):
            raise PlaceholderError(f"{path} is {what}")
