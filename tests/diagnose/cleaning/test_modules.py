"""`clean` on a torch module, whose Python code may take other branches on other inputs."""

import pytest

from layerlag.diagnose import clean

from support.cli import commands_in, run_here
from support.extras import require
from support.penalty import skip_without_traps

require("torch")

import torch  # noqa: E402


class Branching(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.main, self.side = (torch.nn.Linear(32, 32, bias=False) for _ in range(2))
        self.side.weight.data *= 1e-38
        self.gain = torch.nn.Parameter(torch.full((32,), gain))

    def forward(self, x):
        side = self.side(x)
        return self.main(x) + (side * self.gain if len(x) > 100 else side)


@pytest.mark.parametrize(("gain", "changed"), [(1e37, []), (1.0, ["side.weight"])])
def test_a_huge_weight_in_a_branch_that_did_not_run_protects_tiny_ones(gain, changed):
    torch.manual_seed(0)
    module, unseen = Branching(gain).eval(), torch.randn(128, 32)
    before = module(unseen)
    assert [change.tensor for change in clean(module, torch.randn(8, 32)).changes] == changed
    torch.testing.assert_close(module(unseen), before)


class Spectrum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.cat([torch.full((16, 1), 1e-39), torch.ones(48, 1)]))

    def forward(self, x):
        return torch.fft.rfft(x * self.window).abs()


def test_a_module_that_cannot_be_exported_is_cleaned_by_runs():
    skip_without_traps()
    module, x = Spectrum().eval(), torch.randn(64, 32)
    report = clean(module, x)
    assert [(change.tensor, change.values) for change in report.changes] == [("window", 16)]
    assert report.summary.subnormal_ops_before > 0 == report.summary.subnormal_ops_after
    assert not module.window[:16].any()


class Lookup(torch.nn.Module):
    """Its FFT prevents an export. With `masks`, it treats a row of zeros as padding."""

    def __init__(self, masks, tiny_rows=4):
        super().__init__()
        self.table, self.masks = torch.nn.Embedding(200, 16), masks
        self.table.weight.data[-tiny_rows:] *= 1e-40

    def forward(self, ids):
        rows = self.table(ids)
        is_padding = (rows == 0).all(-1, keepdim=True) & self.masks
        return torch.fft.rfft(torch.where(is_padding, 0, rows * 0.3 + 1)).abs()


@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.parametrize("masks", [False, True])
def test_rows_that_the_input_does_not_read_are_zeroed_only_if_that_keeps_their_outputs(masks, stalls):
    skip_without_traps()
    module, every_row = Lookup(masks).eval(), torch.arange(200)[None]
    module.table.weight.data[0, :8] *= 1e-40 if stalls else 1
    before = module(every_row)
    report = clean(module, torch.arange(4)[None])
    torch.testing.assert_close(module(every_row), before)
    assert bool(report.summary.subnormal_ops_before) == stalls
    assert module.table.weight[-4:].any() == masks == bool(report.withheld)


def test_a_table_with_more_tiny_rows_than_can_be_run_is_kept_and_scan_suggests_accepting_it(tmp_path):
    skip_without_traps()
    torch.save(Lookup(False, tiny_rows=190).state_dict(), weights := tmp_path / "net.pt")
    (tmp_path / "build.py").write_text(f"from {__name__} import Lookup\ndef net(): return Lookup(False)")
    out, factory = tmp_path / "out.pt", f"{tmp_path / 'build.py'}:net"
    assert not clean(weights, out, torch.arange(4)[None].numpy(), module=factory).changes
    code, screen = run_here(f"layerlag scan {out}")
    assert code == 1 and "layerlag clean" not in screen
    assert run_here(commands_in(screen, "layerlag ")[-1])[0] == 0


@pytest.mark.parametrize(("name", "kept"), [("attention_mask", 1), ("padding_mask", 0)])
def test_the_padding_of_the_input_hides_no_row_from_the_check(name, kept):
    class Masked(Lookup):
        def forward(self, ids, **masks):
            return super().forward(ids) * (masks[name] == kept)[..., None]

    skip_without_traps()
    module = Masked(True).eval()
    module.table.weight.data[-4:-1, 0] = 1  # only the last row would become all zeros, and it is tried first
    mask = torch.tensor([[1 - kept, kept, kept, kept]])
    assert clean(module, {"ids": torch.arange(4)[None], name: mask}).withheld
    assert module.table.weight[-1].all()
