import re

import pytest

from tests.support.paths import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def commands_in(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    blocks = [re.sub(r" +# .*", "", block) for block in re.findall(r"^```\n(.*?)^```", text, re.MULTILINE | re.DOTALL)]
    return blocks, re.findall(r"`((?:progdiff|make|assert) [^`\n]*|'\.[^`\n]*)`", text)


def test_both_readmes_show_the_same_commands():
    blocks, in_text = commands_in("README.md")
    assert blocks and in_text and commands_in("README.zh-CN.md") == (blocks, in_text)
    assert "(README.zh-CN.md)" in (ROOT / "README.md").read_text(encoding="utf-8")[:100]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], anchor
