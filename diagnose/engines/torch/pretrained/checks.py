"""What the library did to the stored weights: the ones it made up, and whether a cleaned copy loads right."""

from collections.abc import Mapping

import numpy as np

from layerlag.diagnose.base.wording import counted, listed
from layerlag.diagnose.engines.torch.live import LiveModule
from layerlag.diagnose.engines.torch.pretrained.loading import Pretrained
from layerlag.diagnose.engines.torch.state import holding
from layerlag.diagnose.engines.torch.tensors import tensors_in
from layerlag.kernels import floatbits
from layerlag.kernels.errors import LayerlagError
from layerlag.probes.arrays import as_array


def loading_notes(loaded: Pretrained, live: LiveModule) -> list[str]:
    """Raises LayerlagError where an output depends on a weight that the folder lacks."""
    folder, state = loaded.folder, loaded.module.state_dict()
    kind = type(getattr(loaded.module, "pipeline", loaded.module)).__name__
    files = listed(path.relative_to(folder.path) for path in folder.weights)
    notes = [f"It ran in {loaded.dtype}, as stored. {folder.library} built it as {kind}, from {files}."]
    if missing := {name: state[name] for name in loaded.missing if state[name].is_floating_point()}:
        poisoned = {name: np.full_like(as_array(tensor), np.nan) for name, tensor in missing.items()}
        before = _outputs(live)
        with holding(missing, poisoned):
            if _outputs(live) != before:
                raise LayerlagError(
                    f"{folder.name} has no weights for {listed(missing)}, which {kind} would fill with "
                    "random values, so there is no verdict. Give the complete weights, or name the class "
                    "that they were saved from under `architectures` in config.json."
                )
        notes.append(
            f"The folder lacks {counted(len(missing), 'tensor')} that no output uses: {listed(missing)}."
        )
    return notes


def check_loads_as_proven(loaded: Pretrained, again: Pretrained, thresholds: Mapping[str, float]) -> None:
    """`again` is from the cleaned copy. `thresholds` are by the module's names."""
    ours, theirs = loaded.module.state_dict(), again.module.state_dict()
    levels = {ours[name].data_ptr(): level for name, level in thresholds.items()}
    for name in ours.keys() - {*loaded.missing}:
        proven = as_array(ours[name])
        if level := levels.get(ours[name].data_ptr()):
            proven = floatbits.clamp(proven, level)
        if name not in theirs or as_array(theirs[name]).tobytes() != proven.tobytes():
            raise LayerlagError(
                f"{loaded.folder.name} was not cleaned: {loaded.folder.library} changes {name} as it loads, "
                "so the copy is not what was proven. Try one --threshold for all tensors, or call "
                "layerlag.diagnose.clean(module, inputs) and save_pretrained."
            )


def _outputs(live: LiveModule) -> list[bytes]:
    with live.borrowed():
        result = live.run(live.arguments.tensors(live.samples[0].feeds, bool(live.training)))
        return [as_array(tensor.detach()).tobytes() for tensor in tensors_in(result)]
