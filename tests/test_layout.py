"""The promises that hold for the package as a whole."""

import ast
import re
from pathlib import Path

import pytest

import layerlag.diagnose
import layerlag.probes

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("folder", "allowed"), [("kernels", {"kernels"}), ("probes", {"kernels", "probes"})])
def test_imports_go_one_way(folder, allowed):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.update(re.findall(r"layerlag\.(\w+)", ast.unparse(node)))
    assert imported == allowed


def test_the_public_names_stay():
    commands = {
        "ImageOptions",
        "LayerlagError",
        "assert_fast",
        "clean",
        "compare",
        "diagnose",
        "optimize",
        "scan",
    }
    probes = {"census", "count_subnormal_ops", "flush_to_zero", "no_subnormals"}
    for package, names in ((layerlag.diagnose, commands), (layerlag.probes, probes)):
        assert names <= set(package.__all__)
        assert all(callable(getattr(package, name)) for name in package.__all__)


def test_links_in_the_docs_lead_somewhere():
    links = [
        (page.parent / path if path else page, anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text())
    ]
    assert links and [path for path, _ in links if not path.exists()] == []
    for path, anchor in (link for link in links if link[1]):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings], path
