"""Finds an input size at which a model runs, if the model's file gives no size or a wrong one.

The usual sizes for the kind of input are tried in turn. A failure may show that the size was too large or too
small, as when a dense layer gets more values than its weights take (the error's `excess` is then above 1).
The search then bisects towards the size that the layer needs.

A model that does much work for each pixel or token, as super-resolution does, gets a smaller size than usual.
"""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from layerlag.diagnose.base.wording import counted, listed
from layerlag.diagnose.inputs.options import format_shape
from layerlag.diagnose.inputs.samples import role_of
from layerlag.diagnose.model.values import InputSpec, Shape, SizeMismatch, TooMuchWork
from layerlag.kernels.errors import LayerlagError

# The usual lengths of an image's side, a token sequence, a spectrogram and a waveform, the likeliest first.
_SIDES = (224, 112, 256, 128, 640, 320, 416, 512, 384, 299, 227, 160, 192, 96, 100, 300)
_SMALL_SIDES = (64, 32, 48, 28, 24, 16, 12, 8)
_TOKENS = (128, 77, 64, 32, 16, 256, 384, 512, 8, 1)
_FRAMES = (128, 100, 256, 512, 3000, 1500, 80, 64, 40, 32, 16, 8, 1)
_WAVEFORMS = (16000, 512, 1024, 32000, 48000, 160000, 480, 256, 128)
# The usual (height, width) of a line of text. _RECTANGLES adds those of face crops, people and video frames.
_TEXT_LINES = ((48, 320), (32, 320))
_RECTANGLES = (*_TEXT_LINES, (32, 100), (112, 96), (256, 128), (256, 192), (240, 320), (480, 640), (384, 640))
_LONGEST_SIDE, _LONGEST_SEQUENCE = 2048, 1 << 20
_MEL_BINS, _VIDEO_FRAMES = 80, 16
_MOST_HEIGHTS = 6
# An assumed size is halved, up to _MOST_HALVINGS times, while one run takes more multiply-adds than this.
# They take a second or more on one core. A halved length is rounded up to a multiple of _STRIDE.
_MOST_PRODUCTS, _MOST_HALVINGS, _STRIDE = 50e9, 3, 32


class _Template(NamedTuple):
    """A shape with None for the lengths to search for, and the usual values of those lengths."""

    shape: tuple[int | None, ...]
    usual: Sequence[int]
    longest: int = _LONGEST_SEQUENCE

    def fill(self, lengths: Sequence[int]) -> Shape:
        rest = iter(lengths)
        return tuple(length or next(rest) for length in self.shape)

    def fill_all(self, length: int) -> Shape:
        return self.fill([length] * len(self.shape))


def has_open_size(spec: InputSpec) -> bool:
    """Whether an input has an unknown length besides its batch size. A recurrent state doesn't count."""
    return (spec.shape is None or None in spec.shape[1:]) and role_of(spec) != "state"


class SizeSearch:
    """Searches for the shapes of the inputs `unsized`. `check` raises SizeMismatch for shapes that don't fit.

    `check` also gets a limit on the multiply-adds of its run, and may raise TooMuchWork beyond that.
    Only one input, `main`, is searched. Another input takes its lengths from `main` if their shapes
    correspond, as an attention mask does from the token ids, and otherwise gets a usual shape. `images` names
    the inputs that are given image files, and `layout` is the value of --layout.
    """

    def __init__(
        self,
        unsized: Sequence[InputSpec],
        images: Sequence[str],
        layout: str | None,
        check: Callable[[Mapping[str, Shape], float], None],
    ) -> None:
        self._unsized, self._layout, self._check = unsized, layout, check
        self.main = max(
            unsized, key=lambda s: (s.name in images, role_of(s) in ("signal", "index"), len(s.shape or ()))
        )
        self._is_image = self.main.name in images
        self.failures: dict[Shape, SizeMismatch] = {}  # by the main input's shape, in the order tried
        self._too_costly: Shape | None = None  # the usual shape, if a smaller one was used to save time

    def find(self) -> dict[str, Shape]:
        """Returns a shape for each input. Raises LayerlagError, and says what was tried, if none fits."""
        templates = _templates(self.main, self._layout, self._is_image)
        for template in templates:
            if shape := self._usual_or_smaller(template):
                return self._shapes(shape)
        for template in templates:
            is_worth_resizing = self.failures[template.fill_all(template.usual[0])].depends_on_size
            for shape in self._candidates(template) if is_worth_resizing else ():
                if self._fits(shape):
                    return self._shapes(shape)
        (first, cause), *_ = self.failures.items()
        tried = listed((format_shape(shape).replace(",", "x") for shape in self.failures), 8)
        raise LayerlagError(
            f"No shape was found for the input {self.main.name} ({format_shape(self.main.shape)}) at which "
            f"the model runs, among {counted(len(self.failures), 'shape')} tried: {tried}. "
            f"This is why {format_shape(first)} failed: {cause}"
        )

    def note(self, shapes: Mapping[str, Shape]) -> str:
        """A note for the report, which says what was assumed, why, and how to change it."""
        name, found = self.main.name, shapes[self.main.name]
        failed = next(iter(self.failures), None)
        choice = "The first shape at which the model ran was used"
        if self._too_costly:
            reason = (
                f"The model leaves the size of {name} open, and a run at {format_shape(self._too_costly)} "
                f"takes over {2 * _MOST_PRODUCTS / 1e9:.0f} GFLOP."
            )
            choice = "A smaller shape was used to save time"
        elif failed is None:
            reason = f"The model leaves the size of {name} open."
        elif failed == self.main.usual_shape:
            reason = f"The model's file gives {name} the shape {format_shape(failed)}, at which it can't run."
        else:
            reason = f"The model doesn't state the size of {name}, and can't run at {format_shape(failed)}."
        named = [f"{each}={format_shape(shape)}" for each, shape in shapes.items() if shape]
        flag = " --shape ".join(map(shlex.quote, named if shapes.keys() - {name} else [format_shape(found)]))
        assumed = (
            "Images were resized to the shape" if self._is_image else "The input's shape was assumed to be"
        )
        # A short report shows only the first sentence.
        return (
            f"{assumed} {format_shape(found)}; --shape changes it. {reason} "
            f"{choice}, the same as --shape {flag}."
        )

    def _usual_or_smaller(self, template: _Template) -> Shape | None:
        """The template's likeliest shape if the model runs at it, or a smaller one to limit the work."""
        length = template.usual[0]
        usual = template.fill_all(length)
        for halvings in range(_MOST_HALVINGS + 1):
            shape, is_last = template.fill_all(length), halvings == _MOST_HALVINGS or length <= _STRIDE
            try:
                if not self._fits(shape, math.inf if is_last else _MOST_PRODUCTS):
                    break
            except TooMuchWork:
                length = math.ceil(length / 2 / _STRIDE) * _STRIDE
            else:
                self._too_costly = usual if shape != usual else None
                return shape
        return usual if self._fits(usual) else None  # the model may run at no smaller size

    def _fits(self, shape: Shape, most_products: float = math.inf) -> bool:
        if shape not in self.failures:
            try:
                self._check(self._shapes(shape), most_products)
                return True
            except SizeMismatch as error:
                self.failures[shape] = error.with_traceback(None)  # a traceback would keep the activations
        return False

    def _candidates(self, template: _Template) -> Iterator[Shape]:
        """Yields shapes to try. Each must have been tried before the next is asked for."""
        is_picture = template.shape.count(None) == 2
        # If the failure doesn't show whether the square was too large or too small, the model may be an OCR
        # model, which needs a certain height.
        if is_picture and self.failures[template.fill_all(template.usual[0])].excess == 1:
            yield from map(template.fill, _TEXT_LINES)
        yield from self._narrow_down(template)
        if not is_picture:
            return
        yield from map(template.fill, _RECTANGLES)
        squares = {n: self.failures.get(template.fill_all(n)) for n in range(1, template.longest)}
        if too_large := [n for n, error in squares.items() if error and error.excess > 1]:
            # No square has as many values as the weights need, so fix a height and search for the width.
            heights = sorted(template.usual, key=lambda n: abs(math.log(n / too_large[0])))
            for height in (too_large[0], *heights[:_MOST_HEIGHTS]):
                at = template.shape.index(None)
                shape = (*template.shape[:at], height, *template.shape[at + 1 :])
                yield from self._narrow_down(template._replace(shape=shape))

    def _narrow_down(self, template: _Template) -> Iterator[Shape]:
        """Yields a shape for each usual length that no failure rules out, and then bisects the range left."""
        low, high = 0, template.longest
        waiting = list(template.usual)
        while waiting:
            if low < (length := waiting.pop(0)) < high:
                yield (shape := template.fill_all(length))
                excess = self.failures[shape].excess
                low, high = length if excess < 1 else low, length if excess > 1 else high
                # Try last the length that fits exactly if the layer's size is proportional to the input's.
                exact = length / (excess or 1) ** (1 / max(template.shape.count(None), 1))
                if excess not in (0, 1) and math.isclose(exact, round(exact)):
                    waiting.append(round(exact))
        while (low, high) != (0, template.longest) and high - low > 1:
            length = max(math.isqrt(low * high), low + 1)
            yield (shape := template.fill_all(length))
            # If the failure shows neither direction, go larger: usually a layer's kernel was larger than its
            # input.
            low, high = (low, length) if self.failures[shape].excess > 1 else (length, high)

    def _shapes(self, main: Shape) -> dict[str, Shape]:
        declared = self.main.shape or (None,) * len(main)
        lengths = [n for n, fixed in zip(main[1:], declared[1:], strict=True) if not fixed]
        shapes = {}
        for spec in self._unsized:
            own = _templates(spec, self._layout, False)[0]
            if spec is self.main or spec.shape == self.main.shape:
                shapes[spec.name] = main
            elif spec.usual_shape:
                shapes[spec.name] = spec.usual_shape
            elif own.shape.count(None) == len(lengths):
                shapes[spec.name] = own.fill(lengths)
            else:
                shapes[spec.name] = own.fill_all(own.usual[0])
        return shapes


def _templates(spec: InputSpec, layout: str | None, is_image: bool) -> list[_Template]:
    """The shapes that an input may have, likeliest first, judged by its type and its fixed dimensions."""
    is_tokens = (
        bool(spec.dtype.kind in "iub" or spec.table_rows) and role_of(spec) != "signal" and not is_image
    )
    if spec.shape is None:
        ranks = [4] if is_image else [2, 1] if is_tokens else [4, 2, 3]
        ranked = (replace(spec, shape=(1,) * (n > 1) + (None,) * max(n - 1, 1)) for n in ranks)
        return [template for each in ranked for template in _templates(each, layout, is_image)]
    if len(spec.shape) == 3 and (is_image or 3 in spec.shape[::2]) and spec.shape.count(None) > 1:
        batched = _image_templates((1, *spec.shape), layout)
        unbatched = [template._replace(shape=template.shape[1:]) for template in batched]
        # A shape of ?,?,3 may also be a batch of lists of points.
        return unbatched + [_Template((1, *spec.shape[1:]), _FRAMES)] * (not is_image and not spec.shape[0])
    shape = (spec.shape[0] or 1, *spec.shape[1:]) if len(spec.shape) > 1 else spec.shape
    if len(shape) > 3 and not (is_tokens and role_of(spec) == "index"):
        return _image_templates(shape, layout)
    if is_tokens:
        return [_Template(shape, _TOKENS)]
    if shape[1:] == (None, None):
        forms = [((None, _MEL_BINS), _FRAMES), ((_MEL_BINS, None), _FRAMES), ((1, None), _WAVEFORMS)]
        forms += [((_FRAMES[0], None), _FRAMES)]
        return [_Template((shape[0], *form), usual) for form, usual in forms]
    return [_Template(shape, _WAVEFORMS if len(shape) < 3 or shape[1] in (1, 2) else _FRAMES)]


def _image_templates(shape: tuple[int | None, ...], layout: str | None) -> list[_Template]:
    """The templates for a batch of images, videos or volumes."""
    if layout:
        axes = [-1 if layout.lower() == "nhwc" else 1]
    elif shape[1] is None and shape[-1] is None:
        axes = [1, -1]
    else:
        has_colours_last = shape[-1] in (1, 3, 4) and shape[1] not in (1, 3, 4)
        axes = [-1] if has_colours_last else [1] if shape[1] else [-1, 1]
    templates = []
    for colours in (3, 1):
        for axis in axes:
            lengths = list(shape)
            channels = lengths[axis] = lengths[axis] or colours
            if len(shape) == 5 and channels == 3 and lengths.count(None) == 3:
                lengths[lengths.index(None)] = _VIDEO_FRAMES
            # Feature maps and volumes are smaller than photos.
            is_small = channels > 3 or lengths.count(None) > 2
            usual: Sequence[int] = (*_SMALL_SIDES, *_SIDES) if is_small else (*_SIDES, *_SMALL_SIDES)
            if lengths.count(None) > 2:
                usual = tuple(side for side in usual if side <= _SIDES[0])
            templates.append(_Template(tuple(lengths), usual, _LONGEST_SIDE))
    return list(dict.fromkeys(templates))
