"""A model's inputs: the user's arrays, images, text and audio converted for it, or synthetic values."""

from layerlag.diagnose.inputs.given import input_files
from layerlag.diagnose.inputs.loading import load_samples
from layerlag.diagnose.inputs.options import ImageOptions, Inputs, Shapes
from layerlag.diagnose.inputs.samples import Sample, Samples, generate_like, shuffle_integers

__all__ = [
    "ImageOptions",
    "Inputs",
    "Sample",
    "Samples",
    "Shapes",
    "generate_like",
    "input_files",
    "load_samples",
    "shuffle_integers",
]
