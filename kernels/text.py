"""Between bytes and text. It is all UTF-8, and what doesn't convert is spelt as an escape, such as `\\xe9`.

So a stray byte in a name or a comment stops nothing, and two names that differ still do.
"""

ESCAPE = "backslashreplace"


def decode(data: bytes) -> str:
    return data.decode(errors=ESCAPE)


def encode(text: str) -> bytes:
    return text.encode(errors=ESCAPE)
