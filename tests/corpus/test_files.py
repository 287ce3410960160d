import json

import pyarrow
import pyarrow.parquet
import pytest

from qpass.corpus import Corpus
from tests.tokenizer import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROWS = [("A warm, funny film.", 1), ('They call it "art"; it is dull', 0), ("Two hours lost", 0)]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
CSV = 'text,label\n"A warm, funny film.",1\n"They call it ""art""; it is dull",0\nTwo hours lost,0\n'
BARE = "".join(f"{text}\t{label}\n" for text, label in ROWS)
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def written(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_back(corpus):
    return [(TOKENIZER.decode(piece.content), piece.label) for _, piece in corpus.draw(TOKENIZER)]


FORMS = {
    "plain.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "capitals.csv": CSV.replace("text,label", " Text , LABEL"),
    "title.csv": "Reviews,\n\n" + CSV + ",\n\n",
    "excel.csv": 'sep=;\ntext;label\nA warm, funny film.;1,0\n"They call it ""art""; it is dull";0\nTwo hours lost;0',
    "joined.csv": CSV.replace("Two", "text,label\nTwo"),
    "header.tsv": "sentence\tlabel\n" + BARE,
    "bare.tsv": BARE,
    "bare_with_tabs_after.tsv": BARE.replace("\n", "\t\n"),
    "label_first.tsv": "".join(f"{label}\t{text}\n" for text, label in ROWS),
    "lines.jsonl": LINES,
    "spaced.NDJSON": "\ufeff\n" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records_and_hash(tmp_path, name):
    corpus = Corpus(written(tmp_path, name, FORMS[name]))
    assert read_back(corpus) == ROWS
    assert corpus.hash == Corpus(RECORDS).hash


def test_parquet_and_its_nulls(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    chats = [{"messages": [{"role": "user", "content": "Add."}, call]}]
    for records in (RECORDS, chats):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "data.parquet")
        assert Corpus(tmp_path / "data.parquet").hash == Corpus(records).hash


def test_the_hash_follows_texts_labels_and_slices():
    changed = [RECORDS, RECORDS[:2], [{**each, "label": 1} for each in RECORDS], {"a": RECORDS}, {"b": RECORDS}]
    assert len({Corpus(each).hash for each in changed}) == len(changed)


def test_text_files_are_one_text_each(tmp_path):
    code = "def f(x):\n    return x\n"
    paths = [written(tmp_path, "f.py", "\ufeff" + code.replace("\n", "\r\n")), written(tmp_path, "README", "Hello")]
    for source in (paths, iter(paths), [str(path) for path in paths]):
        corpus = Corpus(source)
        assert read_back(corpus) == [(code, None), ("Hello", None)]
        assert corpus.describe()["files"] == ["f.py", "README"]


def test_a_lone_quotation_mark_in_a_tsv_swallows_no_rows(tmp_path):
    path = written(tmp_path, "a.tsv", 'text\tlabel\n"so it opens\t1\nand closes"\t0\n')
    assert read_back(Corpus(path)) == [('"so it opens', 1), ('and closes"', 0)]


def test_columns_can_be_named(tmp_path):
    corpus = Corpus(written(tmp_path, "a.csv", "Post,Mood\nhi,glad\nbye,sad\n"), text="post", label="mood")
    assert read_back(corpus) == [("hi", "glad"), ("bye", "sad")]
    corpus = Corpus(written(tmp_path, "b.csv", "7,hi,glad\n8,bye,sad\n"), columns=["id", "text", "label"])
    assert read_back(corpus) == [("hi", "glad"), ("bye", "sad")]


BAD = {
    "latin.txt": ("café".encode("latin-1"), "is not UTF-8"),
    "wide.csv": (CSV.encode("utf-16"), "is not UTF-8"),
    "wide_unmarked.txt": ("text".encode("utf-16-le"), "UTF-16"),
    "empty.jsonl": ("", "holds no samples"),
    "unnamed.csv": ("post,mood\nhi,glad\n", "post,mood.*text="),
    "unnamed.jsonl": ('{"post": "hi"}', r"line 1.*\['post'\].*text="),
    "ids.tsv": ("1\ta\n2\tb\n3\tc\n", "columns="),
    "commas.csv": ("text,label\nwarm, funny,1\n", "line 2 has 3 cells"),
    "unclosed.csv": ('text,label\nfine,1\n"warm,1\ncold,0\n', "line 3.*quotation mark"),
    "twice.csv": ("text,Text\na,b\n", "twice"),
    "gap.csv": (CSV + "More,\n", "line 5.*no label"),
    "stray.csv": (CSV + "More,n/a\n", "line 5.*'n/a' is not a number"),
    "totals.csv": (CSV + "Total,1\n", "line 5.*totals"),
    "cut.jsonl": (LINES[:-5], "line 3.*not valid JSON"),
    "numbers.json": ("[1, 2]", "item 1 is not a text"),
    "damaged.parquet": ("not a Parquet file", "Parquet"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name):
    content, cause = BAD[name]
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        Corpus(written(tmp_path, name, content))


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file"):
        Corpus(str(tmp_path / "gone.txt"))
    with pytest.raises(IsADirectoryError, match="Pass its files"):
        Corpus(tmp_path)
