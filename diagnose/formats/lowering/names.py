"""Distinct names for layers and values, which MXNet and Caffe let repeat."""


class Names:
    """Hands out each name once. A repeat of conv becomes conv#2."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name
