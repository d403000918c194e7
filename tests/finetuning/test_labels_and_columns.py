"""Which columns a task reads, and which values become its classes."""

import csv
import json
import logging
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse import UserError
from blankverse.objectives.registry import get_host_class
from tests.finetuning.test_labeled_files import read, write_file

FIRST = [f"the mill turns {count} times" for count in range(6)]
SECOND = [f"a barge passes {count} locks" for count in range(6)]
MOODS = ["good", "bad"] * 3


def infer_and_read(task, path, **settings):
    """Return the settings that are inferred from a training file, and the examples that are then read from it."""
    host = get_host_class(task)
    found = host.infer_settings(host.settings_schema(**settings), lambda: read(task, path, **settings))
    return found, read(task, path, **settings | found)


def table(folder, columns, *more_rows):
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True), *more_rows])
    return folder / "a.csv"


def parquet(path, columns, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table(columns).replace_schema_metadata(metadata), path)
    return path


def examples(labels, *texts):
    return [(list(own), label) for label, *own in zip(labels, *texts, strict=True)]


@pytest.mark.parametrize("placeholder", ["", " ", "NA", "n/a", "#N/A", "NaN", "null", "-", "?", "-1", "-100", "\\N"])
@pytest.mark.parametrize("task", ["classify", "text2text"])
def test_an_example_with_a_placeholder_is_left_out_and_counted(task, placeholder, tmp_path, caplog):
    path = table(tmp_path, {"text": FIRST, "label": MOODS}, ["no one read this", placeholder])
    with caplog.at_level(logging.INFO):
        _, found = infer_and_read(task, path)
    assert [label for _, label in found] == MOODS
    assert "1 left out" in caplog.text


def test_a_gap_among_numbers_changes_no_class_or_score(tmp_path):
    path = table(tmp_path, {"text": FIRST, "label": ["10.0", "2.0", "", "10", "NA", "2"]})
    assert infer_and_read("classify", path)[0]["labels"] == ["2", "10"]
    assert [score for _, score in infer_and_read("regress", path)[1]] == [10, 2, 10, 2]


@pytest.mark.parametrize("labels", [["-1", "1"], ["-1", "-2", "0"], ["+", "-"]])
def test_what_looks_like_a_placeholder_is_a_class_where_the_others_need_it(labels, tmp_path):
    found, kept = infer_and_read("classify", table(tmp_path, {"text": FIRST, "label": (labels * 3)[:6]}))
    assert (set(found["labels"]), len(kept)) == (set(labels), 6)


@pytest.mark.parametrize("labels", [["0", "1", "-1"], ["EMEA", "APAC", "NA"], ["racism", "sexism", "none"]])
def test_a_value_that_may_be_a_class_or_a_placeholder_is_left_to_the_user(labels, tmp_path):
    path = table(tmp_path, {"text": FIRST, "label": labels * 2})
    with pytest.raises(UserError, match=r"objective\.missing"):
        infer_and_read("classify", path)
    assert set(infer_and_read("classify", path, missing=[])[0]["labels"]) == set(labels)
    assert [label for _, label in infer_and_read("classify", path, missing=labels[2:])[1]] == labels[:2] * 2


def test_a_rare_minus_one_beside_three_classes_is_the_hubs_marker(tmp_path):
    path = table(tmp_path, {"text": FIRST, "label": [0, 1, 2] * 2}, ["no one agreed on this", -1])
    assert infer_and_read("classify", path)[1] == examples("012012", FIRST)


def test_a_score_that_may_be_a_placeholder_is_left_to_the_user(tmp_path):
    path = table(tmp_path, {"text": FIRST, "score": [0.5, 3, -999, 4, 1, 2]})
    with pytest.raises(UserError, match=r"-999.*objective\.missing"):
        infer_and_read("regress", path)
    assert [score for _, score in infer_and_read("regress", path, missing=["-999"])[1]] == [0.5, 3, 4, 1, 2]


RESPELLINGS = [str, str.upper, str.title, " {} ".format, "{}.".format, lambda label: label.replace("_", " ")]


@given(st.lists(st.tuples(st.sampled_from(["very_good", "bad"]), st.sampled_from(RESPELLINGS)), max_size=4))
def test_the_spellings_of_a_label_are_one_class_with_the_commonest(tmp_path_factory, odd):
    usual = ["very_good", "bad"] * 5
    labels = [respell(label) for label, respell in odd] + usual
    path = table(tmp_path_factory.getbasetemp(), {"text": FIRST[:1] * len(labels), "label": labels})
    found, kept = infer_and_read("classify", path)
    assert found["labels"] == ["bad", "very_good"]
    assert [label for _, label in kept] == [label for label, _ in odd] + usual


@pytest.mark.parametrize("task", ["classify", "regress"])
@pytest.mark.parametrize("row", [["Total", "", "3"], ["", "TOTAL:", "3"], ["", "Average", "0.5"], ["6", "", "Total"]])
def test_a_row_of_totals_is_no_example(task, row, tmp_path):
    path = table(tmp_path, {"id": range(6), "text": FIRST, "label": [0, 1] * 3}, row)
    assert [texts[0] for texts, _ in infer_and_read(task, path)[1]] == FIRST


@pytest.mark.parametrize(
    "header",
    [
        [["text", "score"], ["", "points"]],
        [["Details", "Values"], ["text", "score"]],
        [["Details", "Values"], ["text", "stars"]],
        [[0, 1]],
    ],
)
def test_two_columns_are_read_under_any_header(header, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([*header, *zip(FIRST, [0.5, 3] * 3, strict=True)])
    assert infer_and_read("regress", tmp_path / "a.csv")[1] == examples([0.5, 3] * 3, FIRST)


def test_a_decimal_in_parentheses_is_negative_and_an_integer_is_ambiguous(tmp_path):
    path = table(tmp_path, {"text": FIRST, "stars": ["(2.0)", "(0,5)", "1.0"] * 2})
    assert infer_and_read("regress", path)[1] == examples([-2, -0.5, 1] * 2, FIRST)
    for score, reading in (("(2)", "negative"), ("(1,250)", "thousands")):
        with pytest.raises(UserError, match=rf"line 8: .*{re.escape(score)} .*{reading}"):
            infer_and_read("regress", table(tmp_path, {"text": FIRST, "score": range(6)}, ["one more", score]))


def test_the_word_total_with_a_known_label_is_an_example(tmp_path):
    path = table(tmp_path, {"text": FIRST, "label": [0, 1] * 3}, ["Total", "1"])
    assert infer_and_read("classify", path)[1][-1] == (["Total"], "1")


def test_one_misspelt_label_is_no_class(tmp_path):
    path = table(tmp_path, {"text": FIRST, "label": ["positive", "negative"] * 3}, ["a slip of the pen", "postive"])
    with pytest.raises(UserError, match="'postive'"):
        infer_and_read("classify", path)


@pytest.mark.parametrize(
    "columns",
    [
        {"Tweet": FIRST, "Mood": MOODS},
        {"Mood": MOODS, "Tweet": FIRST},
        {"": range(6), "Tweet": FIRST, "Mood": MOODS, "user_id": [1, 2] * 3, "date": ["2024-01-15"] * 6},
        {"Tweet": FIRST, "label": MOODS, "label_text": ["it is very good", "it is very bad"] * 3, "stars": [1, 5] * 3},
    ],
)
def test_columns_are_found_when_one_reading_is_possible_and_are_logged(columns, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        assert infer_and_read("classify", table(tmp_path, columns))[1] == examples(MOODS, FIRST)
    assert re.search(f"text.*'Tweet'.*label.*'{'label' if 'label' in columns else 'Mood'}'", caplog.text)


@pytest.mark.parametrize("other", ["category", "score", "airline"])
def test_a_label_is_not_guessed_between_two_columns(other, tmp_path):
    path = table(tmp_path, {"text": FIRST, other: [1, 1, 2] * 2, "mood": MOODS})
    with pytest.raises(UserError, match=rf"{other} \(1, 2\) or mood \(good, bad\).*objective\.label"):
        infer_and_read("classify", path)
    assert infer_and_read("classify", path, label="mood")[1] == examples(MOODS, FIRST)


@pytest.mark.parametrize("names", [("text", "reply"), ("sentence", "sentence_2"), ("claim", "evidence"), ("a", "b")])
def test_no_text_of_a_pair_is_dropped(names, tmp_path):
    path = table(tmp_path, {names[0]: FIRST, names[1]: SECOND, "label": MOODS})
    with pytest.raises(UserError, match=rf"'{names[0]}'.*'{names[1]}'.*objective\.texts"):
        infer_and_read("classify", path)
    assert infer_and_read("classify", path, texts=names)[1] == examples(MOODS, FIRST, SECOND)


def test_a_table_with_no_header_does_not_lose_its_first_example(tmp_path):
    with pytest.raises(UserError, match="a header"):
        infer_and_read("classify", table(tmp_path, {"this is an example": FIRST, "good": MOODS}))


def test_snlis_gold_label_is_the_last_of_however_many(tmp_path):
    votes = [["bad"], ["good"] * 5, ["bad", "good"] * 2, ["good"], ["bad"], ["bad"]]
    gold = ["good", "bad", "-", "bad", "good", "bad"]
    rows = [[a, b, *own, label] for a, b, own, label in zip(FIRST, SECOND, votes, gold, strict=True)]
    content = "\n".join(map("\t".join, [["sentence1", "sentence2", "label1", "gold_label"], *rows]))
    expected = [one for one in examples(gold, FIRST, SECOND) if one[1] != "-"]
    assert infer_and_read("classify", write_file(tmp_path, "train.tsv", content))[1] == expected


def test_one_of_two_tag_columns_is_chosen_by_its_number(tmp_path):
    sentence = "#\thttps://example.org\t[2010-01-01]\n1\tFC\tB-ORG\tO\n2\tKöln\tI-ORG\tB-LOC\n3\tsiegt\tO\tO\n\n"
    path = write_file(tmp_path, "train.tsv", sentence * 2)
    with pytest.raises(UserError, match=r"column.*: 3 \(.*\) or 4 \(.*objective\.label"):
        infer_and_read("tag", path)
    for column, tags in (("3", ["B-ORG", "I-ORG", "O"]), ("4", ["O", "B-LOC", "O"])):
        assert infer_and_read("tag", path, label=column)[1] == [(["FC", "Köln", "siegt"], tags)] * 2


def test_conll_2003s_other_columns_are_chosen_by_name(tmp_path):
    path = write_file(tmp_path, "train.txt", "EU NNP B-NP B-ORG\nrejects VBZ B-VP O\n\n" * 2)
    assert infer_and_read("tag", path)[0]["labels"] == ["B-ORG", "O"]
    assert infer_and_read("tag", path, label="pos_tags")[0]["labels"] == ["NNP", "VBZ"]


CLASSES = {"_type": "ClassLabel", "names": ["O", "B-PER", "B-LOC"]}


@pytest.mark.parametrize("feature", [{"_type": "Sequence", "feature": CLASSES}, [CLASSES]])
def test_tags_take_their_names_and_order_from_parquet_metadata(feature, tmp_path):
    columns = {"tokens": [["to", "York"]], "pos_tags": [[7, 9]], "ner_tags": [[0, 2]]}
    found, kept = infer_and_read("tag", parquet(tmp_path / "a.parquet", columns, {"ner_tags": feature}))
    assert (found["labels"], kept) == (CLASSES["names"], [(["to", "York"], ["O", "B-LOC"])])


def test_each_parquet_file_numbers_its_classes_in_its_own_order(tmp_path):
    def file(name, names):
        columns = {"text": FIRST[:3], "label": [0, 1, -1]}
        return parquet(tmp_path / name, columns, {"label": {"_type": "ClassLabel", "names": names}})

    found, kept = infer_and_read("classify", file("train.parquet", ["good", "bad"]))
    assert (found["labels"], kept) == (["good", "bad"], examples(["good", "bad"], FIRST[:2]))
    assert read("classify", file("dev.parquet", ["bad", "good"]), **found) == examples(["bad", "good"], FIRST[:2])
    # A run that has numbers for labels keeps them.
    assert read("classify", tmp_path / "train.parquet", labels=["0", "1"]) == examples(["0", "1"], FIRST[:2])
