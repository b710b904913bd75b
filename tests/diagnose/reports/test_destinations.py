"""--html, --trace and --save never replace a model or an input, and never leave half a file."""

from pathlib import Path

import pytest

from layerlag.diagnose import LayerlagError
from layerlag.diagnose.cli.destination import write_whole
from layerlag.diagnose.cli.output import Output

from support.cli import refusal


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("report.json").write_text('{\n "schema": 1}')
    Path("net-symbol.json").write_text('{\n  "nodes": []}')
    Path("net.onnx.data").write_bytes(b"\x01\x02")
    Path("link.json").symlink_to("report.json")
    Path("hard.json").hardlink_to("report.json")


@pytest.mark.parametrize(
    ("destination", "words"),
    [
        (".", "is a folder"),
        ("absent/page.html", "does not exist"),
        ("report.json/page.html", "does not exist"),
        ("report.json", "already reads or writes"),
        ("link.json", "already reads or writes"),
        ("hard.json", "already reads or writes"),
        ("page.html", "already reads or writes"),
        ("net-symbol.json", "may be part of a model"),
        ("net.onnx.data", "may be part of a model"),
    ],
)
def test_a_bad_destination_is_refused(destination, words):
    with pytest.raises(LayerlagError, match=f"--trace .*{words}"):
        Output(html=Path("page.html"), trace=Path(destination)).check("report.json", None)


def test_it_is_refused_before_the_model_is_opened():
    assert "--html absent/page.html" in refusal("diagnose", "no-model.onnx", "--html", "absent/page.html")


def test_an_earlier_page_is_replaced_through_a_link_and_keeps_its_mode():
    write_whole(page := Path("page"), "<!doctype html>old")
    page.chmod(0o640)
    (link := Path("latest")).symlink_to(page)
    Output(html=link).check()
    write_whole(link, "new")
    assert (link.is_symlink(), page.read_text(), page.stat().st_mode & 0o777) == (True, "new", 0o640)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    Path("page.html").write_text("old")
    before = set(Path().iterdir())
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(LayerlagError, match=r"page.html: can't be written: No space"):
        write_whole(Path("page.html"), "new")
    assert (Path("page.html").read_text(), set(Path().iterdir())) == ("old", before)
