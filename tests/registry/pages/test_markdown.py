"""Text from users stays text."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from modelops.records.lineage import Ancestor, Record
from modelops.registry.pages import markdown as md
from modelops.registry.pages.family_tree import ancestry_svg

AWKWARD = [
    "<BLANK>",
    "__init__",
    "a|b",
    "`x`",
    "[a](b)",
    "**a** ~~b~~",
    "&amp;",
    "\\",
    "- item",
    "1. item",
    "# a",
    "../'\"",
]


@pytest.mark.parametrize("text", AWKWARD)
@pytest.mark.parametrize("style", [md.text, md.code])
def test_text_renders_as_itself_alone_and_in_a_table(text, style):
    render = MarkdownIt().enable(["table", "strikethrough"]).render
    paragraph = ElementTree.fromstring(render(style(text)))
    cell = ElementTree.fromstring(render(md.table(["head"], [[style(text)]]))).find(".//td")
    for element in (paragraph, cell):
        assert "".join(element.itertext()) == text
        assert {item.tag for item in element.iter()} <= {"p", "td", "code"}


def test_long_ancestry_is_shortened_and_is_valid_svg_whatever_the_names():
    ancestors = tuple(Ancestor(f"{text}@v1", "\x00<", version_id="x", made_by=text) for text in AWKWARD)
    picture = ElementTree.fromstring(ancestry_svg(Record("transform", "x", "job", ancestors, None, "digest")))
    assert {"<BLANK>@v1", "6 more", "this version"} <= {element.text for element in picture.iter()}
