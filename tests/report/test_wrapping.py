from progdiff.report.as_text import wrap
from progdiff.report.document import Line


def test_a_word_that_ends_at_the_edge_leaves_no_space_beyond_it():
    rows = wrap(Line([("values " * 12, "")], hang=0), 34)
    assert "".join(text for text, _ in rows[0]) == "values values values values values"
