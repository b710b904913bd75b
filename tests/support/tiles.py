"""Runs what `clean` does in its worker in this process, where the `small_tiles` fixture reaches it."""

from layerlag.diagnose.analysis.cleaning import clean_into
from layerlag.diagnose.analysis.study import Subject
from layerlag.diagnose.options import Options
from layerlag.diagnose.source import FileSource


def plan_of(path, feeds):
    return Subject(FileSource(path), tiles=True).plan(feeds)


def cleaned(path, folder, inputs=None, threshold=None):
    folder.mkdir()
    return clean_into(FileSource(path), Options(inputs=inputs), threshold, folder / path.name)
