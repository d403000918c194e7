"""Labeled files as they are published, and with the mistakes that people make in them."""

import gzip
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from blankverse import UserError
from blankverse.configs.data import FilesConfig
from blankverse.objectives.registry import get_host_class

A, B = 'He said "no', "It rained, then."
GLUE = {
    "CoLA": ("classify", f"gj04\t1\t\t{A}\ngj04\t0\t*\t{B}\n", [([A], "1"), ([B], "0")]),
    "SST-2": ("classify", f"sentence\tlabel\n{A}\t1\n", [([A], "1")]),
    "MRPC": ("classify", f"\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t{A}\t{B}\n", [([A, B], "1")]),
    "QQP": ("classify", f"id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\t{A}\t{B}\t0\n", [([A, B], "0")]),
    "STS-B": ("regress", f"index\tgenre\tsentence1\tsentence2\tscore\n0\tnews\t{A}\t{B}\t3.800\n", [([A, B], 3.8)]),
    "MNLI": (
        "classify",
        f"index\tsentence1_parse\tsentence1\tsentence2\tlabel1\tgold_label\n0\t(S)\t{A}\t{B}\tneutral\tentailment\n",
        [([A, B], "entailment")],
    ),
    "QNLI": ("classify", f"index\tquestion\tsentence\tlabel\n0\t{A}\t{B}\tentailment\n", [([A, B], "entailment")]),
}
PASSAGE = "Ahab sailed north. Ahab sank."


def read(task, path, *, needs_labels=True, files=None, **settings):
    host = get_host_class(task)
    files = FilesConfig(files=str(path), **files or {})
    return host.read(host.settings_schema(**settings), files, "data", needs_labels=needs_labels)


def write_file(folder, name, content):
    (folder / name).write_text(content, "utf-8", newline="")
    return folder / name


def squad(*questions):
    return json.dumps({"version": "2.0", "data": [{"paragraphs": [{"context": PASSAGE, "qas": questions}]}]})


def make_question(number, *answers):
    answers = [{"answer_start": start, "text": text} for start, text in answers]
    return {"id": f"q{number}", "question": "Who?", "answers": answers}


@pytest.mark.parametrize("name", GLUE)
def test_each_of_glues_layouts_is_read_with_no_settings(name, tmp_path):
    task, content, expected = GLUE[name]
    assert read(task, write_file(tmp_path, "train.tsv", content)) == expected


def test_every_format_gives_the_same_examples(tmp_path):
    records = [
        {"idx": 0, "premise": "café", "hypothesis": B, "label": 1},
        {"idx": 1, "premise": A, "hypothesis": "", "label": 0},
    ]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    (tmp_path / "b.json").write_text(json.dumps(records, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "c.parquet")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), tmp_path / "d.arrow")
    sheet = f'My labels\r\n\r\nPremise;Hypothesis;Label \r\ncafé;{B};1.0\r\n"He said ""no";;0\r\n'
    (tmp_path / "e.csv").write_bytes(sheet.encode("utf-16"))
    assert read("classify", tmp_path, labels=["no", "yes"]) == [(["café", B], "yes"), ([A, ""], "no")] * 5


@pytest.mark.parametrize(
    "content",
    [
        "#\tO\nNew York\tB-LOC\n\t\nGo\tO\n",
        "-DOCSTART- -X- -X- O\r\n\r\n# SYM O O\r\nYork NNP I-NP B-LOC\r\n\r\n\r\nGo VB I-VP O",
        "# id = 1\n1\t#\t_\tO*\n2-3\tx\t_\t_*\n2\tYork\t_\tB-LOC*\n\n1\tGo\t_\tO*\n".replace("*", "\t_" * 6),
        '{"tokens": ["#", "York"], "ner_tags": [0, 1]}\n{"tokens": ["Go"], "ner_tags": [0]}\n',
        "id token pos tag\n# sent_id = 1\n1 # SYM O\n2 York NNP B-LOC\n\n1 Go VB O\n",
    ],
    ids=["tabs", "2003", "universal", "json", "numbered"],
)
def test_sentences_are_read_from_each_kind_of_conll(content, tmp_path):
    first, second = read("tag", write_file(tmp_path, "train.conll", content), labels=["O", "B-LOC"])
    assert (first.words[0], first.words[1][-4:], first.tags) == ("#", "York", ["O", "B-LOC"])
    assert second == (["Go"], ["O"])


def test_squad_is_read_nested_or_flat(tmp_path):
    nested = write_file(tmp_path, "a.json", squad(make_question(1, (18, " Ahab")), make_question(2)))
    flat = [
        {"id": f"q{number}", "question": "Who?", "context": PASSAGE, "answers": {"text": texts, "answer_start": starts}}
        for number, texts, starts in ((1, ["Ahab"], [19]), (2, [], []))
    ]
    expected = [("q1", "Who?", PASSAGE, [(19, "Ahab")]), ("q2", "Who?", PASSAGE, [])]
    assert read("qa", nested) == read("qa", write_file(tmp_path, "b.json", json.dumps(flat))) == expected


MISTAKES = {
    "unknown label": ("classify", "a.tsv", "text\tlabel\nx\tyes\ny\tmaybe\n", r'a.tsv, line 3: .*"maybe"'),
    "short row": ("classify", "a.tsv", "text\tlabel\nx\tyes\ny\n", r"a.tsv, line 3: .*1 column"),
    "missing column": (
        "classify",
        "a.jsonl",
        '{"text": "x", "label": "no"}\n{"text": "y", "mood": "no"}\n',
        r"a.jsonl, line 2: .*'label'.*text, mood.*objective.label",
    ),
    "half a pair": (
        "classify",
        "a.jsonl",
        '{"premise": "x", "hypothesis": "z", "label": "no"}\n{"premise": "y", "label": "no"}\n',
        r"a.jsonl, line 2: .*'hypothesis'",
    ),
    "no number": ("regress", "a.csv", "text,score\nx,1\ny,inf\n", r'a.csv, line 3: .*"inf"'),
    "thousands": ("regress", "a.tsv", "text\tscore\nx\t1,5\ny\t1,250\n", r"a.tsv, line 3: .*1,250"),
    "unknown tag": ("tag", "a.txt", "x yes\n\ny no\nz B-X\n", r'a.txt, line 4: .*"B-X"'),
    "missing tag": ("tag", "a.txt", "x yes\n\ny no\nz\n", r"a.txt, line 4: .*1 column"),
    "answer elsewhere": (
        "qa",
        "a.json",
        squad(make_question(1), make_question(2, (0, "Ishmael"))),
        r'a.json, line 1, record 1, paragraph 1, question 2 \(id "q2"\): .*"Ishmael"',
    ),
    "answer misplaced": (
        "qa",
        "a.json",
        squad(make_question(1), make_question(2, (99, "sank"))),
        r'"q2".*\b99\b.*\b24\b',
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_names_its_file_and_row_or_is_skipped_on_request(mistake, tmp_path):
    task, name, content, message = MISTAKES[mistake]
    path, settings = (
        write_file(tmp_path, name, content),
        {"labels": ["no", "yes"]} if task in ("classify", "tag") else {},
    )
    with pytest.raises(UserError, match=message):
        read(task, path, **settings)
    assert len(read(task, path, files={"skip_bad": True}, **settings)) == 1


def test_a_test_set_needs_no_labels(tmp_path):
    write_file(tmp_path, "a.tsv", "index\tsentence\n0\tx\n")
    write_file(tmp_path, "b.jsonl", '{"sentence": "y", "label": -1}\n')
    assert read("classify", tmp_path, needs_labels=False, labels=["0", "1"]) == [(["x"], None), (["y"], None)]
    assert read("text2text", tmp_path, needs_labels=False, labels=["no", "yes"]) == [("x", None), ("y", None)]


def test_numbers_are_not_taken_for_labels_whose_order_was_never_given(tmp_path):
    host = get_host_class("classify")
    found = host.infer_settings(
        host.settings_schema(), lambda: read("classify", write_file(tmp_path, "a.tsv", "text\tlabel\nx\tyes\ny\tno\n"))
    )
    with pytest.raises(UserError, match=r'b.tsv, line 2: .*"0"'):
        read("classify", write_file(tmp_path, "b.tsv", "text\tlabel\nx\t0\n"), **found)


@pytest.mark.parametrize("other", ["text", "instruction", "premise"])
def test_a_source_is_not_guessed_among_several_fields(other, tmp_path):
    path = write_file(tmp_path, "a.jsonl", json.dumps({"source": "reuters", other: "x", "summary": "y"}))
    with pytest.raises(UserError, match=f"'source'.*'{other}'.*objective.template"):
        read("text2text", path, files={"skip_bad": True})
    assert read("text2text", path, template={other: None}) == [("x", "y")]


def test_a_whole_number_is_one_label_however_it_is_written(tmp_path):
    path = write_file(tmp_path, "a.tsv", "text\tlabel\nw\t1\nx\t1.0\ny\t1.000E+00\nz\t007\n")
    assert [example.label for example in read("classify", path)] == ["1", "1", "1", "007"]
