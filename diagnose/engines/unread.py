"""Engines that run only files of their own, which layerlag does not read."""

from dataclasses import dataclass

from layerlag.diagnose.engines.protocol import Engine
from layerlag.kernels.errors import LayerlagError


@dataclass
class Unread(Engine):
    title: str
    files: str

    def device(self) -> str:
        raise LayerlagError(
            f"{self.title} runs only {self.files} files, which layerlag can't read or write. "
            "Count your own program with `layerlag run -- COMMAND`."
        )


LITERT, NCNN = Unread("LiteRT", ".tflite"), Unread("ncnn", ".param and .bin")
