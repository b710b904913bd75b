"""`report`: saved JSON opens whole, in every form, and anything else is refused in plain words."""

import io
import json
import math
import re
from html.parser import HTMLParser
from itertools import pairwise

import pytest
from rich.console import Console

from layerlag.diagnose import LayerlagError, diagnose
from layerlag.diagnose.render.html import charts, render_page
from layerlag.diagnose.render.terminal import print_report
from layerlag.diagnose.render.trace import render_trace
from layerlag.diagnose.report.loading import load_report

from support.cli import layerlag, layerlag_json, refusal
from support.explained import Net, dead_filters
from support.saved_reports import COMMANDS, FOLDER, saved, with_hostile_text, with_layers, write


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += "" if self.lasttag in ("script", "style") else data


def terminal(report, everything):
    console = Console(file=io.StringIO(), width=400)
    print_report(console, report, everything)
    return console.file.getvalue()


def holds(new, old):
    """Whether `new` has all of `old`, and perhaps more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("command", COMMANDS)
def test_a_report_of_the_first_release_opens_whole(command):
    report = load_report(FOLDER / f"{command}.json")
    assert holds(report.to_dict(), saved(command))
    page = Page(render_page(report))
    assert all(finding.message in page.text for finding in report.findings)
    assert page.links == ["data:,"]
    assert not re.search(r"\b(None|nan)\b", page.text)
    assert json.loads(render_trace(report))["traceEvents"][0]["args"] == {"name": f"layerlag {command}"}


@pytest.mark.parametrize("command", COMMANDS)
def test_names_stay_text(tmp_path, command):
    report = load_report(write(with_hostile_text(saved(command)), tmp_path))
    page = Page(render_page(report))
    assert (page.tags.count("script"), page.tags.count("img")) == (1, 0)
    for text in (page.text, terminal(report, everything=True)):
        assert "[/bold]" in text
        assert "\x1b" not in text


def test_a_fresh_report_survives_saving(tmp_path):
    report = diagnose(dead_filters(flawed=True).save(tmp_path / "net.onnx"))
    assert load_report(write(report.to_dict(), tmp_path)) == report


def test_keys_from_older_and_newer_releases_are_no_obstacle(tmp_path):
    report = saved("diagnose")
    del report["explanation"], report["machine"]["penalties"]
    report["layers"][0]["added_later"] = 1
    loaded = load_report(write(report, tmp_path))
    assert (loaded.explanation, loaded.machine.penalties) == (None, [])
    assert 'id="roofline"' not in render_page(loaded)


def test_a_figure_that_was_not_finite_opens_as_nan(tmp_path):
    report = saved("diagnose")
    report["summary"] |= {"projected_slowdown": None, "seconds": None, "measured_interval": [1, None]}
    report["summary"] |= {"engine_seconds": {"mxnet": None}}
    report["explanation"]["roofline"][0]["gflops"] = None
    loaded = load_report(write(report, tmp_path))
    summary = loaded.summary
    figures = summary.projected_slowdown, summary.measured_interval[1], summary.engine_seconds["mxnet"]
    assert all(map(math.isnan, (*figures, loaded.explanation.roofline[0].gflops)))
    assert summary.seconds is None
    assert holds(loaded.to_dict(), report)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_opens_as_a_shell_saved_it_whatever_its_paths_hold(tmp_path, encoding):
    report = saved("diagnose") | {"model": "模型/caf\udce9.onnx"}
    (tmp_path / "report.json").write_text(json.dumps(report, indent=1), encoding, newline="\r\n")
    assert load_report(tmp_path / "report.json").model == "模型/caf\\udce9.onnx"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda report: report.update(schema=2), "its schema is 2"),
        (lambda report: report.pop("schema"), "no schema number"),
        (lambda report: report.update(command=["x"]), "no command"),
        (lambda report: report.pop("layers"), "missing required field `layers`"),
        (lambda report: report["layers"][1].update(seconds="1"), r"got `str` - at `\$.layers\[1\].seconds`"),
        (lambda report: report["layers"][1].update(flops=10**400), r"`\$.layers\[1\].flops`"),
        (lambda report: report["layers"][1].update(flops=None), r"got `null` - at `\$.layers\[1\].flops`"),
        (
            lambda report: report["findings"][0].update(severity="dire"),
            r"'dire' - at `\$.findings\[0\].severity`",
        ),
        (
            lambda report: report["causes"][0].update(exponents={"x": 1}),
            r"`key` in `\$.causes\[0\].exponents`",
        ),
    ],
)
def test_a_damaged_report_is_refused(tmp_path, spoil, words):
    spoil(report := saved("diagnose"))
    with pytest.raises(LayerlagError, match=words):
        load_report(write(report, tmp_path))


@pytest.mark.parametrize(
    "content", [b"", b'{"schema": 1, "comm', b"\x08\x07{\xff", b"{" + b"[" * 100_000, b"[]"]
)
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(LayerlagError, match="file: not a layerlag report"):
        load_report(tmp_path / "file")


def test_the_trace_has_each_layer_by_name_and_keeps_projections_apart():
    report = load_report(FOLDER / "diagnose.json")
    events = json.loads(render_trace(report))["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}

    def spans(track):
        return [event for event in events if event["ph"] == "X" and event["tid"] == tracks[track]]

    measured = spans("measured: layers in onnxruntime")
    timed = {layer.name: pytest.approx(layer.seconds * 1e6) for layer in report.layers if layer.seconds}
    assert {span["name"]: span["dur"] for span in measured} == timed
    assert all(first["ts"] + first["dur"] < second["ts"] for first, second in pairwise(measured))
    projected = spans("projected: what subnormals would add on intel-avx512")
    assert sum(span["dur"] for span in projected) == pytest.approx(
        report.summary.subnormal_ops * 0.03, rel=1e-3
    )


def test_the_histogram_marks_exactly_the_subnormal_range():
    chart = charts.histogram({-149: 1, -127: 5, -126: 5, -64: 1, -63: 1, 20: 1000})
    assert [column.zone for column in chart.columns] == ["subnormal"] * 2 + ["tiny"] * 2 + ["normal"] * 2
    assert (chart.columns[2].x, chart.columns[4].x) == (chart.subnormal_end, chart.tiny_end)
    assert chart.columns[-1].x + chart.column_width == pytest.approx(100, abs=0.01)


def test_two_thousand_layers_still_fit_a_screen(tmp_path):
    report = load_report(write(with_layers(2000), tmp_path))
    assert terminal(report, everything=False).count("\n") < 36
    assert len(render_page(report)) < 2_500_000


def test_report_makes_the_same_files_as_the_command_did(tmp_path):
    net = Net(1, 8, 8, 8)
    net.conv("x", 8, 8, name="<script>[/bold]")
    net.save(tmp_path / "net.onnx")
    write(
        layerlag_json("diagnose", "net.onnx", "--html", "a.html", "--trace", "a.json", cwd=tmp_path), tmp_path
    )
    done = layerlag("report", "report.json", "--all", "--html", "b.html", "--trace", "b.json", cwd=tmp_path)
    assert "<script>[/bold]" in done.stdout
    for suffix in (".html", ".json"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


def test_report_exits_0_on_a_problem_and_2_on_a_missing_file(tmp_path):
    assert layerlag_json("report", FOLDER / "diagnose.json")["findings"][0]["severity"] == "problem"
    assert "absent.json: No such file" in refusal("report", tmp_path / "absent.json")
