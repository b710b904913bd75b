""".pt2 and TorchScript files run behind `trust`, against the hardware's count of torch's own load."""

import numpy as np
import pytest

from layerlag.diagnose import LayerlagError, assert_fast, clean, compare, diagnose

from support.extras import require
from support.library_files import save_program
from support.penalty import skip_without_traps

require("torch")

import torch  # noqa: E402
from torch import nn  # noqa: E402

from support.torch_models import hardware_count  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _seeded():
    skip_without_traps()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.ModuleList([nn.Linear(32, 32)])
        self.right = nn.ModuleList([nn.Linear(32, 32)])
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(self.left[0](x)) + self.act(self.right[0](x))


class Net(nn.Module):
    def __init__(self, decay=1e-38):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(32, 8)
        self.block.right[0].weight.data[::4] *= decay

    def forward(self, x, shift):
        with torch.no_grad():
            hidden = self.block(x)
        return self.head(hidden) + shift


def example(rows=8):
    return torch.randn(rows, 32), torch.randn(8)


def saved(kind, folder, module, arguments):
    if kind in ("exported", "traced"):
        return save_program(folder / ("net.pt2" if kind == "exported" else "net.pt"), module, arguments)
    script = torch.jit.script(module.eval())
    (torch.jit.freeze(script) if kind == "frozen" else script).save(folder / "net.pt")
    return folder / "net.pt"


def loaded(path):
    return torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)


def stalls(path, arguments):
    module = loaded(path)
    return hardware_count(torch.no_grad()(lambda: module(*arguments)))


def counted(path, inputs=None, **options):
    return assert_fast(path, inputs, float("inf"), trust=True, target="host", **options)


@pytest.mark.parametrize("kind", ["exported", "traced", "scripted"])
def test_layers_and_causes_have_the_users_names_and_cleaning_is_checked(kind, tmp_path):
    path = saved(kind, tmp_path, Net(), arguments := example())
    report = counted(path, arguments)
    assert report.summary.subnormal_ops == stalls(path, arguments) > 0
    assert [(layer.name, layer.op) for layer in report.layers] == [
        ("block.left.0", "Linear"),
        ("block.act", "ReLU"),
        ("block.right.0", "Linear"),
        ("block.act#2", "ReLU"),
        ("block:add", "add"),
        ("head", "Linear"),
        ("add", "add"),
    ]
    assert (report.causes[0].tensor, report.causes[0].layers[0]) == ("block.right.0.weight", "block.right.0")
    cleaning = clean(path, out := path.with_stem("out"), arguments, trust=True)
    assert [change.tensor for change in cleaning.changes] == ["block.right.0.weight"]
    assert cleaning.summary.subnormal_ops_after == stalls(out, arguments) == 0
    torch.testing.assert_close(loaded(out)(*arguments), loaded(path)(*arguments), rtol=1e-6, atol=0)


def test_a_constant_is_a_cause_and_is_cleaned(tmp_path):
    path = saved("frozen", tmp_path, net := Net(), arguments := example())
    constants = loaded(path).code_with_constants[1].const_mapping
    cause = counted(path, arguments).causes[0].tensor
    assert torch.equal(constants[cause.removeprefix("CONSTANTS.")], net.block.right[0].weight)
    clean(path, tmp_path / "out.pt", arguments, trust=True)
    assert stalls(tmp_path / "out.pt", arguments) == 0 < stalls(path, arguments)


def test_a_pt2_runs_on_its_own_example_or_at_any_size_that_it_allows(tmp_path):
    arguments, path = (torch.randn(8, 32), torch.zeros(8)), tmp_path / "net.pt2"
    shapes = ({0: torch.export.Dim("rows")}, None)
    torch.export.save(torch.export.export(Net().eval(), arguments, dynamic_shapes=shapes), path)
    report = diagnose(path, trust=True, target="host")
    assert report.summary.subnormal_ops == stalls(path, arguments)
    assert any("in the file (x)." in note for note in report.notes)
    assert all(layer.seconds for layer in report.layers)
    assert any("layerlag clean" in (f.fix or "") and "--trust" in f.fix for f in report.findings)
    np.save(tmp_path / "x.npy", (larger := example(24))[0].numpy())
    assert counted(path, tmp_path / "x.npy").summary.subnormal_ops == stalls(path, larger)


def test_a_trace_gives_its_shapes_and_is_compared_with_a_healthy_copy(tmp_path):
    slow, fast = (save_program(tmp_path / f"{d}.pt", Net(d), example()) for d in (1e-38, 1))
    report = compare(slow, fast, trust=True)
    assert report.inputs.synthetic and report.causes[0].tensor == "block.right.0.weight"


class Branching(Net):
    def forward(self, x, shift):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x, shift),))


def test_a_pt2_with_no_onnx_form_is_cleaned_by_runs(tmp_path):
    path = saved("exported", tmp_path, Branching(), arguments := example())
    assert clean(path, tmp_path / "out.pt2", trust=True).summary.inputs_checked
    assert stalls(tmp_path / "out.pt2", arguments) == 0 < stalls(path, arguments)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = torch.full((8, 32), 1e-20)
        self.usual, self.rare = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x, rate: int, gain: float = 1.0):
        self.state = self.state * self.state
        return (self.usual(x) if rate == 16000 else self.rare(x)) * gain + self.state


def test_a_script_takes_numbers_follows_its_branch_and_starts_from_its_stored_state(tmp_path):
    path, x = saved("scripted", tmp_path, Streaming(), ()), torch.randn(8, 32)
    report = counted(path, (x, 8000))
    assert [layer.name for layer in report.layers] == ["mul", "rare", "mul#2", "add"]
    assert report.summary.subnormal_ops > 0 and report.causes[0].tensor == "state"
    with pytest.raises(LayerlagError, match="shapes cannot be multiplied"):
        counted(path, (torch.ones(8, 5), 8000))


def test_without_trust_nothing_is_loaded(tmp_path, monkeypatch):
    path = save_program(tmp_path / "net.pt")
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("loaded"))
    for attempt in (diagnose, assert_fast, lambda path: compare(path, path)):
        with pytest.raises(LayerlagError, match=r"can run any code.*--trust"):
            attempt(path)
    assert clean(path, tmp_path / "out.pt").summary.inputs_checked == 0
