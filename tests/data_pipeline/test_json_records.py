"""JSON files that are one object. The layouts are those of `DataFrame.to_json` in pandas 3."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.errors import UserError
from tests.data_pipeline.support import TEXTS, read


def layouts(texts, field):
    index = [str(7 * number % 11) for number in range(len(texts))]  # As after a shuffle.
    rows = [{field: text, "stars": stars} for stars, text in enumerate(texts)]
    return {
        "columns": {name: {at: row[name] for at, row in zip(index, rows, strict=True)} for name in rows[0]},
        "index": dict(zip(index, rows, strict=True)),
        "split": {"columns": list(rows[0]), "index": index, "data": [list(row.values()) for row in rows]},
        "records": rows,
        "table": {"schema": {"fields": [{"name": field, "type": "string"}]}, "data": rows},
        "values": [list(row.values()) for row in rows],
        "series": dict(zip(index, texts, strict=True)),
        "lists": {name: [row[name] for row in rows] for name in rows[0]},
        "data": {"data": rows},
        "strings": {"version": "1.0", "data": texts},
        "another wrapper": {"count": len(rows), "reviews": rows},
    }


@pytest.mark.parametrize("layout", layouts(TEXTS, "text"))
def test_each_layout_gives_its_texts_in_order(layout, tmp_path):
    for field, indent in (("text", None), ("text", 2), ("review", None)):
        (tmp_path / "a.json").write_text(json.dumps(layouts(TEXTS, field)[layout], indent=indent))
        assert read(tmp_path) == TEXTS


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", layouts(TEXTS, "text"))
def test_a_table_that_is_named_as_json_lines_is_read_too(layout, indent, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(layouts(TEXTS, "text")[layout], indent=indent))
    assert read(tmp_path) == TEXTS


def test_json_lines_of_arrays_are_not_flattened(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(TEXTS) + "\n")
    assert read(tmp_path) == TEXTS
    for words in (2, 50_000):
        (tmp_path / "a.jsonl").write_text(f"{json.dumps(['word'] * words)}\n" * 2)
        with pytest.raises(UserError, match=r"a\.jsonl.*object"):
            read(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        {"0": {"0": "a", "1": "b"}, "1": {"0": 5, "1": None}},
        {"0": {"0": 5, "1": "a"}, "1": {"0": 7, "1": "b"}},
        {"0": {"0": "a", "1": "b"}},
        {"0": {"0": "a"}, "1": {"0": "b"}},
    ],
)
def test_unnamed_columns_are_told_from_rows_by_their_types_or_their_number(content, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert read(tmp_path) == ["a", "b"]


@given(
    st.lists(st.text('a1 "{}[],:\né', min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(list(layouts(TEXTS, "text"))),
)
def test_any_texts_come_back(tmp_path_factory, texts, layout):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(layouts(texts, "text")[layout]))
    assert read(path) == texts


def test_a_record_with_a_text_is_not_replaced_by_its_parts(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"text": "a post", "items": [{"text": "a comment"}]}))
    assert read(tmp_path) == ["a post"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": [{"text": "a"}], "test": [{"text": "b"}]}, "lists.*train, test"),
        ({"review": {"first": "a", "second": "b"}}, "rows.*columns"),
        ({"0": {"0": "a", "1": "b"}, "1": {"0": "c", "1": "d"}}, "rows.*columns"),
        ({"columns": ["text", "stars"], "data": [["a"]]}, "'data'.*'columns'"),
    ],
)
def test_an_unclear_table_is_refused_even_when_bad_records_are_skipped(content, message, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        read(tmp_path, skip_bad=True)
