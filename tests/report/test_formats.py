import re
from html.parser import HTMLParser

import pytest

from progdiff.diff.compare import compare
from progdiff.ir.job import Job
from progdiff.report.diff_report import diff_document
from tests.support import tiny
from tests.support.paths import FIXTURES, SAMPLES

RUNS = SAMPLES / "v1" / "runs"
HOSTILE = "<script>x</script>[red]```|\\x1b]0;title\\x07"


@pytest.fixture
def hostile(tmp_path, gm_text):
    """The fixture with a parameter named in markup and escape codes."""
    text = gm_text.replace("'classifier.w'", f"'{HOSTILE}'").replace(
        "param classifier.w :", f"param {HOSTILE.encode().decode('unicode_escape')} :"
    )
    (tmp_path / "hostile.txt").write_text(text)
    return FIXTURES / "gm.txt", tmp_path / "hostile.txt"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("form", ["text", "json", "markdown", "html"])
def test_no_control_character_gets_out(cli, hostile, form):
    status, out, _ = cli(*hostile, "--ops", "--format", form)
    assert status == 1 and "title" in out
    assert not re.search("[\x00-\x09\x0b-\x1f]", out)


def test_names_stay_text_in_html(cli, hostile):
    page = Page(cli(*hostile, "--format", "html")[1])
    assert "script" not in page.tags
    assert HOSTILE in page.text


def test_names_stay_text_in_markdown(cli, hostile):
    out = cli(*hostile, "--format", "markdown")[1]
    outside_code = re.sub(r"(?ms)^(`{3,})text\n.*?^\1$", "", out)
    assert "<script>" in out and "<script>" not in outside_code


def test_the_page_is_self_contained_and_has_folds_and_plots(cli):
    page = Page(text := cli(RUNS / "gm", RUNS / "gm+recompute", "--format", "html")[1])
    links = set(re.findall(r'href="([^"]*)"', text))
    assert "src" not in page.attributes and len(links) > 200
    assert links <= {f"#{name}" for name in re.findall(r' id="([^"]*)"', text)}
    assert (page.tags.count("svg"), page.tags.count("polyline")) == (3, 6)
    assert page.tags.count("details") > 3
    assert "16 ops, all by recompute" in page.text


def test_introduced_findings_head_the_report(cli):
    lines = cli(RUNS / "gm", RUNS / "sharding+gm")[1].splitlines()
    assert next(line for line in lines[1:] if line and "ops" not in line).startswith("Findings")
    assert "Findings" not in cli(RUNS / "sharding+gm", RUNS / "gm")[1]


def test_a_finding_shows_its_op_among_its_neighbours(cli):
    status, out, _ = cli("check", RUNS / "sharding+gm")
    assert status == 1
    assert re.search(r"scale\(.*\n  >\s+#\d+ O adam\(.*\n.*adam\(", out)
    assert "and 17 more; ranks 0-1" in out


def test_pir_constants_fold_into_their_users(cli, corpus):
    out = cli(corpus / "built/3.3.1/pir/auto_dp", corpus / "built/3.3.1/pir/auto_dp_gm")[1]
    assert "accumulators reset, with 32 constants" in out


def test_a_long_communication_table_keeps_only_its_changed_rows():
    reduced = [f"y{ring} = c_allreduce_sum(x) ring_id={ring}" for ring in range(8)]
    jobs = [Job([tiny.program("\n".join(lines))], "tiny") for lines in (reduced, [*reduced, reduced[3]])]
    (section,) = (part for part in diff_document(compare(*jobs)).sections if part.label == "Communication")
    table, rest = section.content
    assert [row[1] for row in table.rows] == ["3"] and rest.text.startswith("7 other rows are unchanged")
