"""`--generate`: one run is the prompt and its cached steps, through the library's own loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layerlag.diagnose.engines.torch.calling import Arguments


@dataclass(frozen=True)
class Generation(Arguments):
    """Greedy, and never stopping early, so that every run takes the same steps."""

    steps: int = 0
    is_one_call = False

    def __call__(self, module: Any, tensors: Mapping[str, Any]) -> Any:
        from transformers import GenerationMixin

        # Some models wrap this loop in passes of their own, as Whisper does to detect the language.
        loop = GenerationMixin.generate if module.config.is_encoder_decoder else type(module).generate
        result = loop(
            module,
            **tensors,
            max_new_tokens=self.steps + 1,
            min_new_tokens=self.steps + 1,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
            trust_remote_code=False,
        )
        return result.sequences, result.logits
