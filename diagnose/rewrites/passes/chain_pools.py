"""chain-pools: max pools of growing sizes on one tensor become a chain of small pools.

    MaxPool(x, a + b - 1)  =  MaxPool(MaxPool(x, a), b)

So pools of 5, 9 and 13 become three pools of 5. Each pool needs stride 1, no dilation, an odd size and the
padding that keeps its input's size, and must return no indices. onnxruntime's max pool gives a result for a
NaN that depends on the order of its comparisons, so outputs near a NaN may differ.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from layerlag.diagnose.execution.steps import Step
from layerlag.diagnose.rewrites.editor import Editor, Site
from layerlag.diagnose.rewrites.structure import Structure


def sites(model: Structure) -> list[Site]:
    chains = defaultdict[str, list[Step]](list)
    for step in sorted(filter(_keeps_size, model.steps("MaxPool")), key=_kernel):
        chain = chains[step.proto.input[0]]
        if not chain or all(
            a < b or a == b == 1 for a, b in zip(_kernel(chain[-1]), _kernel(step), strict=True)
        ):
            chain.append(step)
    return [Site(chain, partial(_chain, steps=chain)) for chain in chains.values() if chain[1:]]


def _kernel(step: Step) -> list[int]:
    return list(step.attribute("kernel_shape"))


def _half_padding(kernel: Sequence[int]) -> list[int]:
    return [size // 2 for size in kernel] * 2


def _keeps_size(step: Step) -> bool:
    kernel, is_same = _kernel(step), step.attribute("auto_pad", "NOTSET").startswith("SAME")
    return (
        len(step.writes) == 1
        and all(size % 2 for size in kernel)
        and {*step.attribute("strides", []), *step.attribute("dilations", [])} <= {1}
        and (is_same or list(step.attribute("pads", [])) == _half_padding(kernel))
    )


def _chain(editor: Editor, steps: Sequence[Step]) -> None:
    """`steps` go from the smallest pool to the largest, which need not be their order in the graph."""
    value, covered = steps[0].proto.input[0], [1] * len(_kernel(steps[0]))
    for index, step in enumerate(steps):
        rest = [size - done + 1 for size, done in zip(_kernel(step), covered, strict=True)]
        first_reader = min(steps[index:], key=editor.model.order.__getitem__)
        value = editor.add_before(first_reader, "MaxPool", value, kernel_shape=rest, pads=_half_padding(rest))
        editor.replace_with_value(step, value)
        covered = _kernel(step)
