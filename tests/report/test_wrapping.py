from progdiff.report.as_text import wrap
from progdiff.report.document import Line, Table, cell_count


def test_a_word_that_ends_at_the_edge_leaves_no_space_beyond_it():
    rows = wrap(Line([("values " * 12, "")], hang=0), 34)
    assert "".join(text for text, _ in rows[0]) == "values values values values values"


def test_wide_characters_line_up():
    rows = Table(["name", "size"], [["编码器.权重", "1"], ["weight", "2"]]).lines()
    assert len({cell_count(row.text[: -len(last)]) for row, last in zip(rows, ("size", "1", "2"))}) == 1


def test_a_table_that_is_too_wide_is_split_and_loses_no_column():
    table = Table(["variant", "a" * 30, "b" * 30, "c" * 30], [["gm", "1", "2", "3"]], repeats=1)
    assert [part.rows for part in table.parts(80)] == [[["gm", "1", "2"]], [["gm", "3"]]]
