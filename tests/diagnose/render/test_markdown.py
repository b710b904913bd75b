"""The summary for a pull request, as a CommonMark parser with GitHub's tables reads it."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from layerlag.diagnose.base.wording import printable
from layerlag.diagnose.render.markdown import render_markdown

from support.cli import layerlag, refusal
from support.crowded_reports import COMMAND, CROWDED, finding, naming, stored
from support.saved_reports import COMMANDS, FOLDER

OUR_HTML = re.compile(r"<!-- layerlag \w+ -->|<details><summary>Notes \(\d+\)</summary>|</details>")
# What GitHub turns into a mention, a reference, a link, an emoji or mathematics, outside code.
LIVE = re.compile(r"[@#$]|://|www\.\w|:\w+:|GH-\d")


def parsed(report):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(render_markdown(report))


def words(token):
    return "".join(child.content for child in token.children)


def assert_inert(tokens):
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert [child.content for child in inline if child.type == "text" and LIVE.search(child.content)] == []
    assert all(OUR_HTML.fullmatch(token.content.strip()) for token in tokens if token.type == "html_block")
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h3"]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_report_of_the_first_release_has_a_short_summary(command):
    assert_inert(tokens := parsed(stored(command)))
    assert "table_open" in {token.type for token in tokens} and len(render_markdown(stored(command))) < 3000


@pytest.mark.parametrize("kind", CROWDED)
def test_names_stay_text_and_whole(kind):
    name = naming("markup")
    assert_inert(tokens := parsed(CROWDED[kind](name)))
    text = "\n".join(words(token) for token in tokens if token.type == "inline")
    assert printable(name(1)) in text
    assert len(re.findall("«.*?»", text)) == len(re.findall(re.escape(printable(name(0))[:40]), text))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"|`\\*_<>[]()!#@&~:.-+=1a \n\t", "```", "www.", "<b>"]), min_size=1))
def test_any_name_is_one_cell_and_one_sentence(pieces):
    name, report = "".join(pieces), stored("clean")
    fix = finding("x", "problem", message=name, command=f"x\n{name}")
    report = replace(report, model=name, changes=[replace(report.changes[0], tensor=name, values=7)])
    assert_inert(tokens := parsed(replace(report, findings=[fix], notes=[name])))
    cells = [words(tokens[index + 1]) for index, token in enumerate(tokens) if token.type == "td_open"]
    assert (cells[0].split(), cells[2:]) == (printable(name).split(), ["7"])
    assert [token.type for token in tokens].count("fence") == 1


def test_a_command_is_whole_in_a_fence_of_its_action():
    fences = [token for token in parsed(CROWDED["stalled"](naming("hub"))) if token.type == "fence"]
    assert len(fences) == 3 and (fences[0].content, fences[0].level) == (f"{COMMAND}\n", 2)


def test_the_flag_replaces_only_its_own_file(tmp_path):
    for _ in range(2):
        assert layerlag("report", FOLDER / "scan.json", "--markdown", tmp_path / "pr.md").returncode == 0
    assert (tmp_path / "pr.md").read_text(encoding="utf-8") == render_markdown(stored("scan"))
    (tmp_path / "README.md").write_text("# Mine")
    assert "not a summary" in refusal("report", FOLDER / "scan.json", "--markdown", tmp_path / "README.md")
