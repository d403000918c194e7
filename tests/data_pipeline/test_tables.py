"""CSV and TSV, Parquet, Arrow and ArrayRecord, each written by its own library."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from hypothesis import given
from hypothesis import strategies as st

from blankverse.errors import UserError
from tests.data_pipeline.support import TEXTS, read, read_counting

ROWS = [["id", "text", "score"], *([str(index), text, "0,5"] for index, text in enumerate(TEXTS))]


def table(rows, **dialect):
    written = io.StringIO()
    csv.writer(written, **dialect).writerows(rows)
    return written.getvalue()


SAVED_AS = {
    "clean": lambda: table(ROWS),
    "semicolons": lambda: table(ROWS, delimiter=";"),
    "tabs": lambda: table(ROWS, delimiter="\t"),
    "bars, all quoted": lambda: table(ROWS, delimiter="|", quoting=csv.QUOTE_ALL),
    "upper-case header": lambda: table([["ID", " TEXT", "SCORE"], *ROWS[1:]]),
    "title": lambda: "Books, poems, plays, and text\n\n" + table(ROWS, delimiter=";"),
    "padded title": lambda: table([["Text", "", ""], ["", "", ""], *ROWS]),
    "title as wide as the table": lambda: "Books, poems, plays\n" + table(ROWS),
    "title that could be a header": lambda: "Content\n" + table([["", "review", "stars"], *ROWS[1:]], delimiter=";"),
    "headings over the header": lambda: table([["Book", "", "Values"], *ROWS]),
    "headings over two columns": lambda: table([["Book", "Values"], *(row[1:] for row in ROWS)]),
    "units": lambda: table([["review", "length"], ["", "cm"], *(row[1:] for row in ROWS[1:])]),
    "parenthesized negatives": lambda: table([["review", "stars"], *([text, "(2.0)"] for text in TEXTS)]),
    "missing numbers": lambda: table([["review", "stars"], *zip(TEXTS, ["NA", "\u22122", "#DIV/0!"], strict=True)]),
    "totals": lambda: table([["review", "stars"], *(row[1:] for row in ROWS[1:]), ["Total", 9], ["Average", 3]]),
    "totals in a column of numbers": lambda: table([["stars", "review", "n"], *ROWS[1:], ["Total", "", 9]]),
    "pandas' unnamed columns": lambda: table([[0, 1], *(row[1:] for row in ROWS[1:])]),
    "pandas' Series": lambda: table([[0], *(row[1:2] for row in ROWS[1:])]),
    "Excel's hint": lambda: "sep=;\n" + table(ROWS, delimiter=";"),
    "blank rows": lambda: table([one for row in ROWS for one in (row, [], ["", "", ""])]).rstrip(),
    "trailing separators": lambda: table([[*row, ""] for row in ROWS]),
    "joined files": lambda: table(ROWS[:2]) + "\ufeff" + table([ROWS[0], *ROWS[2:]]),
    "CRLF inside cells": lambda: table(ROWS, lineterminator="\n").replace("\n", "\r\n"),
    "pandas' index": lambda: table([["", "review"], *(row[:2] for row in ROWS[1:])]),
    "pandas' index, saved twice": lambda: table(
        [["", "Unnamed: 0", "review"], *([row[0], *row[:2]] for row in ROWS[1:])]
    ),
    "pandas' index, moved last": lambda: table([["text", ""], *(row[1::-1] for row in ROWS[1:])]),
    "one column": lambda: table([row[1:2] for row in ROWS], delimiter=";"),
    "another name beside numbers": lambda: "Reviews\n" + table([["", "review", "stars"], *ROWS[1:]], delimiter=";"),
}


@pytest.mark.parametrize("name", ["a.CSV", "a.tsv"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_tables_as_people_save_them_give_the_same_documents(form, name, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / name).write_bytes(SAVED_AS[form]().encode(encoding))
        assert read(tmp_path) == TEXTS


CELLS = st.text(st.sampled_from('ab ,;\t"\n'), min_size=1).filter(str.strip)


@given(st.lists(CELLS, min_size=1, max_size=6), st.sampled_from(",;\t"), st.integers(0, 2))
def test_any_text_that_python_writes_to_a_table_comes_back(tmp_path_factory, texts, separator, column):
    path = tmp_path_factory.getbasetemp() / ("any.tsv" if separator == "\t" else "any.csv")
    rows = [[*["other"] * column, text, *["x"] * (2 - column)] for text in ["text", *texts]]
    path.write_text(table(rows, delimiter=separator), newline="")
    assert read(path) == texts


@pytest.mark.parametrize(
    "texts", [['"Hello", he said', "b"], ['"An open quote', "swallows no", 'rows"'], ['"Quoted"', "b"], ['5" disk']]
)
def test_a_tsv_that_quotes_nothing_keeps_its_quotes(texts, tmp_path):
    (tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read(tmp_path) == texts


@pytest.mark.parametrize("before", [0, 6000])
@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        (['"Quoted"', '"b" c'], None),
        (['"Quoted"', "b"], None),
        (['"b', 'c"'], None),
        (['"a ""b"""', "c"], ['a "b"', "c"]),
        (['"a\tb"', '"c\nd"'], ["a\tb", "c\nd"]),
        (['"a, b"', "c"], ["a, b", "c"]),
    ],
)
def test_what_a_tsvs_quotes_mean_does_not_depend_on_where_they_are(cells, texts, before, tmp_path):
    rows = ["x"] * before + cells[:1] + ["x"] * before + cells[1:]
    (tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(f"{cell}\t1\n" for cell in rows))
    first, second = texts or cells
    assert read(tmp_path) == ["x"] * before + [first] + ["x"] * before + [second]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "a.csv, line 4: .*3 columns.* 2"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3: .*closed"),
        ("a.csv", 'id,text\n1,"a" b\n', "line 2: .*closing"),
        ("a.csv", "question,answer\na,b\n", "cannot tell.*question, answer.*data.text_field"),
        ("a.tsv", "the first document\t1\nthe second\t0\n", "cannot tell.*data.text_field"),
        ("a.tsv", "the first document\tNA\nthe second\t0\n", "cannot tell.*data.text_field"),
        ("a.csv", "the first document\nthe second\n", "data.format=text data.split=line"),
        ("a.tsv", 'id\ttext\n1\t"a ""b"""\n2\t"b" c\n', "line 3: .*line 2.*data.format=csv.*data.format=plain-tsv"),
        ("a.csv", "text,score,\na, b,1\nc, d,1\n", "line 2: .*3 columns"),
        ("a.csv", "id,text\n", "empty.*a.csv"),
        ("a.parquet", "PAR1 and no more", "a.parquet: .*Parquet"),
        ("a.arrow", "nothing of the kind", "a.arrow: .*Arrow"),
        ("a.array_record", "nothing of the kind", "a.array_record: .*ArrayRecord"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_table_is_named_with_its_line_and_cause(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "field", "texts"),
    [
        ("a.csv", "id,type,message\n1,text,a\n2,text,b\n", "message", ["a", "b"]),
        ("a.csv", "type,message\ntext,a\nimage,b\n", "message", ["a", "b"]),
        ("a.tsv", "id\ttext\n1\ta title, body, end\n2\tas, it, is\n", None, ["a title, body, end", "as, it, is"]),
        ("a.csv", "text\nmail, text, fax\nred, green, blue\n", None, ["mail, text, fax", "red, green, blue"]),
        ("a.csv", 'id,text\n1,"x\ndef f(self,text,n):\nf(a,b,c)"\n', None, ["x\ndef f(self,text,n):\nf(a,b,c)"]),
        ("a.csv", "id;review\n1;a, b, c\n2;d, e, f\n", None, ["a, b, c", "d, e, f"]),
        ("a.csv", "body,page,transcript\n0,1,a\n0,2,b\n", None, ["a", "b"]),
        ("a.csv", 'id, text\n1, a\n2, "b, c"\n', None, ["a", "b, c"]),
    ],
)
def test_a_row_is_not_taken_for_the_header(name, content, field, texts, tmp_path):
    (tmp_path / name).write_text(content)
    assert read(tmp_path, text_field=field) == texts
    if field is not None:
        with pytest.raises(UserError, match=r"line 1: cannot tell.*data.text_field"):
            read(tmp_path)


@pytest.mark.parametrize(
    ("content", "texts", "dropped"),
    [
        ("text,score\na,1\nSubtotal,1\nMean,2\nb,3\nTotal,6\n", ["a", "Mean", "b"], {"empty_documents": 2}),
        ("id,text\n1,a\n2,Total\n", ["a", "Total"], {}),
        ("text\na\nTotal\n", ["a", "Total"], {}),
    ],
)
def test_a_row_of_totals_needs_a_figure_and_is_counted(content, texts, dropped, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    assert read_counting(tmp_path) == (texts, dropped)


@pytest.mark.parametrize(("name", "separator"), [("a.csv.gz", ","), ("a.tsv.gz", "\t")])
def test_skipping_keeps_the_rows_before_an_early_truncation(name, separator, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(table(ROWS, delimiter=separator).encode())[:-4])
    assert read_counting(tmp_path, skip_bad=True) == (TEXTS, {"damaged_files": 1})


def test_skipping_a_row_keeps_those_round_it(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'id,text\n1,a\n2,b,c\n3,"d" e\n4,\xe9\n5,\n6,f\n')
    assert read_counting(tmp_path, skip_bad=True) == (["a", "f"], {"bad_records": 3, "empty_documents": 1})


def write_arrow_stream(content, path):
    with pyarrow.ipc.new_stream(path, content.schema) as writer:
        writer.write_table(content, max_chunksize=2)


def write_gzipped_parquet(content, path):
    pyarrow.parquet.write_table(content, path)
    path.write_bytes(gzip.compress(path.read_bytes()))


COLUMNAR = {
    "a.PARQUET": lambda content, path: pyarrow.parquet.write_table(content, path, row_group_size=2, compression="zstd"),
    "a.parquet.gz": write_gzipped_parquet,
    "a.parquet.gzip": lambda content, path: pyarrow.parquet.write_table(content, path, compression="gzip"),
    "a.feather": pyarrow.feather.write_feather,
    "data-00000-of-00001.arrow": write_arrow_stream,
}


@pytest.mark.parametrize("name", COLUMNAR)
def test_columnar_files_give_their_text_and_name_a_bad_row(name, tmp_path):
    plain = pyarrow.array(TEXTS)
    for column in (plain, plain.cast("large_string"), plain.cast("binary"), plain.dictionary_encode()):
        COLUMNAR[name](pyarrow.table({"meta": [{"a": 1, "b": "c"}] * 3, "Content": column}), tmp_path / name)
        assert read(tmp_path) == TEXTS
    with pytest.raises(UserError, match=r"'meta'.*struct.*data.text_field"):
        read(tmp_path, text_field="meta")

    COLUMNAR[name](pyarrow.table({"text": [b"a", b"b", None, b"\xe9", b"x" * 99, b"c"]}), tmp_path / name)
    with pytest.raises(UserError, match=f"{name}, row 3: 'text'.*null"):
        read(tmp_path)
    assert read_counting(tmp_path, skip_bad=True, max_characters=9) == (["a", "b", "c"], {"bad_records": 3})

    COLUMNAR[name](pyarrow.table({"text": TEXTS}), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(UserError, match=f"{name}.*Download"):
        read(tmp_path)


def example(text):
    """A tf.train.Example, spelt out in protobuf's wire format, with the text and one integer."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    features = {b"text": field(1, field(1, text.encode())), b"stars": field(3, field(1, b"\x05"))}
    return field(1, b"".join(field(1, field(1, name) + field(2, value)) for name, value in features.items()))


@pytest.mark.parametrize("encode", [example, str.encode, lambda text: json.dumps({"text": text}).encode()])
def test_array_records_hold_examples_text_or_json(encode, tmp_path):
    path = tmp_path / "c4-train.array_record-00000-of-01024"
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for text in TEXTS:
        writer.write(encode(text))
    writer.close()
    assert read(tmp_path) == TEXTS
    path.write_bytes(path.read_bytes()[:70_000])
    with pytest.raises(UserError, match="ArrayRecord"):
        read(tmp_path)
