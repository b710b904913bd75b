"""Eager PyTorch as an engine. This file is imported even if torch is unused, so it imports torch lazily."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from layerlag.diagnose.base.libraries import import_optional
from layerlag.diagnose.engines.live_source import LIVE, ModuleSource
from layerlag.diagnose.engines.protocol import CannotRun, Engine, Instance, Job, LayerCase, Variant
from layerlag.diagnose.engines.runner import CpuRunner
from layerlag.diagnose.formats.source import Source
from layerlag.diagnose.model.values import Feeds
from layerlag.kernels.fpmode import flush_mode, get_flush


class Torch(Engine):
    folds = False
    records = True
    # The code that users are shown to turn on flush-to-zero.
    recipe = """\
import torch
# Before the first tensor operation, on the thread that will run the model:
# worker threads keep the mode that they started with.
torch.set_flush_denormal(True)"""

    def device(self) -> str:
        return f"CPU, torch {import_optional('torch', 'PyTorch', 'torch').__version__}"

    def load(self, job: Job) -> AbstractContextManager[Instance]:
        if not isinstance(job.source, ModuleSource):
            raise CannotRun(
                "torch runs only a torch.nn.Module: name the function that builds it with --module"
            )
        from layerlag.diagnose.engines.torch.live import load_instance

        return load_instance(job, job.source)

    def variants(self, source: Source, feeds: Feeds) -> Sequence[Variant]:
        from layerlag.diagnose.engines.torch.variants import variants_of

        assert isinstance(source, ModuleSource)
        return variants_of(LIVE[source.captured], feeds)

    @contextmanager
    def load_by_recipe(self, job: Job) -> Iterator[Instance]:
        """Loads on one thread, so that torch's OpenMP workers start only after `recipe` has run.

        They start at the first parallel operation, and keep the flush-to-zero setting that they start with.
        """
        with self.load(replace(job, threads=1)) as instance, flush_mode(get_flush()):
            import torch

            # This call starts no OpenMP worker, but it may start torch's other pool (pthreadpool), which the
            # whole process shares. If started after the recipe, that pool would also flush in later runs.
            torch.set_num_threads(job.threads)
            self.follow_recipe()
            yield instance

    def prepare(self, case: LayerCase, flush: bool) -> CpuRunner:
        self.device()  # raises if torch is missing
        from layerlag.diagnose.engines.torch.operators import bind

        try:
            compute = bind(case)
            runner = CpuRunner(lambda: [compute()], flush)
            runner.run()
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise CannotRun(str(error).strip().partition("\n")[0]) from None
        return runner


ENGINE = Torch()
