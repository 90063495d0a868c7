import csv
import gzip
import io
import json
import logging
import os
import random
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from ruqlm_hf import RuqLMError, read_documents
from ruqlm_hf.data import files, json_values, plain
from ruqlm_hf.data.reader import read_records
from ruqlm_hf.data.records import Completion, Conversation, passages
from ruqlm_hf.data.stories import sample_stories

TEXTS = [
    "كان يا ما كان، في قديم الزمان، قطة صغيرة تحب اللعب.",
    'He said "hello"; then, at last, he left.',
    "السطر الأول من القصة\nوهذا هو السطر الثاني",
    "NA",
    "007",
    "ذهب الولد إلى المدرسة في الصباح الباكر مع أخته.",
]
ROWS = [["id", "text"], *([str(number), text] for number, text in enumerate(TEXTS))]


def table(rows, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


def workbook(**sheets):
    book, out = Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def parquet(records):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), out)
    return out.getvalue()


RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXT_FORMS = {
    "a.txt": "\n<|endoftext|>\n".join(TEXTS),
    "spaced.md": "<|endoftext|>\n\n" + "".join(f"{text}\n\n <|endoftext|> \n" for text in TEXTS) + "<|endoftext|>",
    "a.jsonl": JSONL,
    "blank lines [1].JSONL": "\n" + JSONL.replace("}\n", "}\n\n"),
    "escaped.ndjson": "".join(json.dumps({" Text ": text, "body": "x"}) + "\n" for text in TEXTS),
    "array.json": json.dumps(RECORDS, ensure_ascii=False, indent=2),
    "lines.json": JSONL,
    "strings.json": json.dumps(TEXTS, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}, ensure_ascii=False),
    "a.csv": table(ROWS),
    "قصص.Csv": table([["الرقم", "النص"], *ROWS[1:]], ";"),
    "a.tsv": table(ROWS, "\t"),
    "titled.csv": "Stories, first draft\n\n" + table([[*row, "x"] for row in ROWS]) + ",,\n\n",
    "padded title.csv": table([["Stories", ""], ["", ""], *ROWS], ";"),
    "hint.csv": "sep=;\n" + table(ROWS, ";"),
    "one column.csv": table([row[1:] for row in ROWS]),
    "grouped.csv": table([["Details", "", "Votes"], ["id", "Proverb", "up"], *([*row, "3"] for row in ROWS[1:])]),
    "numbered.csv": table([["Text #", "Text"], *ROWS[1:]]),
    "article ids.csv": table([["article", "paragraph"], *ROWS[1:]]),
    "titled ids.csv": "Stories, first draft\n" + table([["article", "text"], *ROWS[1:]]),
    "document ids.jsonl": "".join(json.dumps({"document": f"doc-{n}", "line": t}) + "\n" for n, t in ROWS[1:]),
    "index.csv": table([["", "Proverb"], *ROWS[1:]]),
    "odd names.csv": table([["Who wrote it, and when?", "story"], *ROWS[1:]]),
    "no header.tsv": table(ROWS[1:], "\t"),
    "no header.csv": table([row[1:] for row in ROWS[1:]]),
    "joined.csv": table(ROWS[:3] + ROWS[:1] + ROWS[3:]),
}
BINARY_FORMS = {
    "a.xlsx": workbook(Stories=ROWS),
    "titled.XLSX": workbook(
        Notes=[["Read the next sheet."]], One=[["My stories"], [], *ROWS[:3]], Two=ROWS[:1] + ROWS[3:]
    ),
    "a.parquet": parquet(RECORDS),
}


def read(source, text_field=None):
    return list(read_documents(source, text_field))


@pytest.mark.parametrize("name", TEXT_FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1256"])
def test_every_form_and_encoding_gives_the_same_documents(write, name, encoding):
    assert read(write(name, TEXT_FORMS[name], encoding)) == TEXTS
    windows = TEXT_FORMS[name].replace("\n", "\r\n").encode(encoding)
    assert read(write(name + ".GZ", gzip.compress(windows))) == TEXTS


@pytest.mark.parametrize("name", BINARY_FORMS)
def test_workbooks_and_parquet_give_the_same_documents(write, name):
    assert read(write(name, BINARY_FORMS[name])) == TEXTS
    assert read(write(name + ".gz", gzip.compress(BINARY_FORMS[name]))) == TEXTS


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("a.csv", "text\none; two\nthree, four\nfive; six\n", ["one; two", "three, four", "five; six"]),
        (
            "a.csv",
            "Proverb\nMore haste, less speed.\nNo pain, no gain.\n",
            ["More haste, less speed.", "No pain, no gain."],
        ),
        ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        (
            "a.csv",
            "story,It was a dark night.\npoem,Roses are red.\nstory,The end came.\n",
            ["It was a dark night.", "Roses are red.", "The end came."],
        ),
        ("a.csv", "Saying,when\nLook before you leap,3 March 2024\n", ["Look before you leap"]),
        (
            "a.csv",
            "كلمة,معنى\nكتاب,شيء يقرأ في المدرسة\nقصة,حكاية\nقط,حيوان أليف يعيش في البيت\n",
            ["شيء يقرأ في المدرسة", "حكاية", "حيوان أليف يعيش في البيت"],
        ),
        (
            "a.csv",
            "from,type,said\nAli,text,See you\nSam,voice,I am on my way home now.\n",
            ["See you", "I am on my way home now."],
        ),
        ("a.csv", "text,gloss\ncat,an animal that says meow\n", ["cat"]),
        ("a.csv", "content,source\n从前有一只猫。,A book of old tales\n", ["从前有一只猫。"]),
        ("a.json", '{"tale": "It was a dark night.", "tags": [{"name": "night"}]}', ["It was a dark night."]),
        ("a.txt", "واحد\n\u200e<|endoftext|>\u200f\n\ufeffاثنان", ["واحد", "اثنان"]),
        ("a.csv", "word\nhello\n", ["word", "hello"]),
        ("a.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"Open\n', ['"Hi," he said', '"Open']),
        (
            "a.tsv",
            '1\t"It rains.\nWe stay in."\t7\n2\t"It clears.\nWe go out."\t8\n',
            ["It rains.\nWe stay in.", "It clears.\nWe go out."],
        ),
        ("a.tsv", 'id\ttext\n1\t"It opens\n2\tGoes on\n3\tIt ends"\n', ['"It opens', "Goes on", 'It ends"']),
        ("a.jsonl", '{"text": 1.50}\n\ufeff{"text": "2024-01-02"}', ["1.50", "2024-01-02"]),
        ("a.jsonl", '{"text": " a\u2028b "}\n', [" a\u2028b "]),
        ("a.txt", "one <|endoftext|> two\n\nthree", ["one <|endoftext|> two\n\nthree"]),
        ("a.txt", "ـــ ً", ["ـــ ً"]),
        ("corpus", "no extension", ["no extension"]),
    ],
)
def test_text_stays_as_it_was_typed(write, name, content, expected):
    assert read(write(name, content)) == expected


def test_short_mixed_utf8_is_never_taken_for_another_encoding(write):
    rng, words = random.Random(0), sample_stories(1)[0].split()
    for _ in range(100):
        text = " ".join(word + rng.choice(["Speak", "thou", "’", "é"]) for word in rng.sample(words, rng.randint(1, 6)))
        assert read(write("a.txt", text)) == [text]


@settings(max_examples=60)
@given(
    texts=st.lists(st.text('aب "\\\n{}[],\t', min_size=1).map(lambda text: f"x{text}x"), min_size=1),
    chunk=st.integers(1, 40),
)
def test_documents_do_not_depend_on_where_reads_end(tmp_path_factory, texts, chunk):
    folder = tmp_path_factory.getbasetemp()
    records = [{"text": text, "more": [None, True, -1.5e10]} for text in texts]
    forms = {"p.txt": "\n<|endoftext|>\n".join(texts), "p.json": json.dumps(records, indent=1)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "_CHUNK", chunk)
        patch.setattr(json_values, "_CHUNK", chunk)
        for name, content in forms.items():
            (folder / name).write_bytes(content.encode())
            assert read(folder / name) == texts


def test_a_long_document_arrives_in_the_same_pieces_from_any_format(write):
    text = " ".join(sample_stories(800)) + "ب" * 40_000
    pieces = list(read_records(write("a.txt", text)))
    assert (
        pieces
        == list(read_records(write("a.jsonl", [text])))
        == list(passages(text[i : i + 999] for i in range(0, len(text), 999)))
    )
    assert "".join(piece.text for piece in pieces) == text
    assert max(len(piece.text) for piece in pieces) <= 16_384
    assert read(write("a.csv", table([["text"], [text]]))) == [text]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_can_be_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.jsonl")
    threading.Thread(target=pipe.write_bytes, args=[JSONL.encode()], daemon=True).start()
    assert read(pipe) == TEXTS


def test_a_folder_is_read_in_order_and_the_rest_is_counted(write, tmp_path, caplog):
    write("b/two.jsonl", ["two"])
    write("a.txt", "one")
    for name in (
        ".hidden.txt",
        ".git/x.txt",
        "~$open.xlsx",
        "photo.png",
        "README.md",
        "run/.ruqlm-files.json",
        "c.txt",
    ):
        write(name, "" if name == "c.txt" else "not data")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert read(tmp_path) == ["one", "two"]
    assert "skipped 7 hidden or unrelated (README.md, b/loop, photo.png, ...)" in caplog.text
    assert "c.txt: no text" in caplog.text


def test_what_is_left_out_is_noted(write, caplog):
    caplog.set_level(logging.INFO)
    assert read(write("a.jsonl", [{"text": "a"}, {"text": None}, {"text": " "}])) == ["a"]
    read([write(name, (TEXT_FORMS | BINARY_FORMS)[name]) for name in ("titled.csv", "index.csv", "titled.XLSX")])
    read(write("a.txt", TEXTS[0], "cp1256"))
    read(write("b.xlsx", workbook(Tales=[["id", "tale"], *ROWS[1:]], Notes=[["Typed last spring."]])))
    for note in (
        "b.xlsx: reading the sheets 'Tales', 'Notes'",
        "a.jsonl: skipped 2 with no text or no answer, the first at line 2",
        "titled.csv, line 1: skipped, as it is above the header",
        "index.csv: reading the field 'Proverb'",
        "sheet 'Notes': skipped",
        "Windows-1256",
    ):
        assert note in caplog.text


def test_two_fields_of_prose_need_a_choice(write):
    path = write("a.csv", "Proverbs,Explanation\nLook before you leap,Think about it first.\n", "utf-8-sig")
    with pytest.raises(RuqLMError, match="'Proverbs', 'Explanation'; choose with --text-field"):
        read(path)
    with pytest.raises(RuqLMError, match="no field 'meaning'; the fields are 'Proverbs'"):
        read(path, "meaning")
    assert read(path, " proverbs") == ["Look before you leap"]
    assert read(path, "Proverbs,Explanation") == ["Look before you leap\nThink about it first."]
    assert read(write("b.tsv", "2\tIt was late.\tWe went home.\n3\tIt rained hard.\tWe stayed in.\n"), "2") == [
        "It was late.",
        "It rained hard.",
    ]


def test_the_named_field_must_be_in_one_file_of_several(write, tmp_path, caplog):
    write("a.jsonl", [{"text": "one"}])
    write("b.jsonl", [{"arabic": "اثنان", "english": "two"}])
    assert read(tmp_path, "english") == ["one", "two"]
    assert "a.jsonl has no field 'english'" in caplog.text
    with pytest.raises(RuqLMError, match="no field 'english'; the fields are 'text'"):
        read([tmp_path / "a.jsonl"] * 2, "english")


MESSAGES = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
TURNS = (("user", "Q"), ("assistant", "A"))


@pytest.mark.parametrize(
    "record, expected",
    [
        ({"prompt": "Q", "messages": MESSAGES}, Conversation(TURNS)),
        ({"messages": json.dumps(MESSAGES)}, Conversation(TURNS)),
        (
            {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
            Conversation(TURNS),
        ),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, Conversation(TURNS)),
        ({"system": "S", "conversations": MESSAGES}, Conversation((("system", "S"), *TURNS))),
        ({"system": "S", "prompt": MESSAGES[:1], "completion": "A"}, Conversation((("system", "S"), *TURNS), 2)),
        ({"system": "", "history": "", "instruction": "Q", "output": "A"}, Conversation(TURNS)),
        (
            {"system": "S", "history": [["Hi", "Hello"]], "instruction": "Q", "output": "A"},
            Conversation((("system", "S"), ("user", "Hi"), ("assistant", "Hello"), *TURNS)),
        ),
        (
            {"history": [["Hi", "Hello"]], "messages": [{"role": "system", "content": "S"}, *MESSAGES]},
            Conversation((("system", "S"), ("user", "Hi"), ("assistant", "Hello"), *TURNS)),
        ),
        ({"prompt": "Q", "completion": " A"}, Completion("Q", " A")),
        ({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, Conversation(TURNS, 1)),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, Conversation(TURNS)),
        (
            {"Instruction": "Add", "Input": "1 2", "Output": 3},
            Conversation((("user", "Add\n\n1 2"), ("assistant", "3"))),
        ),
    ],
)
def test_records_with_answers_are_recognised(write, record, expected):
    assert list(read_records(write("a.jsonl", [record]))) == [expected]
    assert list(read_records(write("a.parquet", parquet([record])))) == [expected]


def test_examples_in_other_shapes(write):
    assert list(read_records(write("a.jsonl", [MESSAGES, MESSAGES]))) == [Conversation(TURNS)] * 2
    assert list(read_records(write("a.csv", "prompt,completion\nThe sky is, blue\n"))) == [
        Completion("The sky is", " blue")
    ]
    assert read(write("b.jsonl", [{"text": "T"}, {"messages": MESSAGES}, {"messages": MESSAGES[:1]}])) == ["T", "Q\nA"]


GOOD = '{"text": "fine"}\n'
BROKEN = [
    ("a.jsonl", GOOD + "\n" + '{"text": "cut\n' + GOOD, "a.jsonl, line 3: the record is not valid JSON"),
    ("a.jsonl", GOOD + '{"text": "cut', "line 2: the record is not valid JSON"),
    ("a.jsonl", GOOD + '{"title": "Some other field"}', "line 2: the record lacks 'text'"),
    ("a.jsonl", GOOD + '{"text": ["a"]}', "line 2: the field 'text' holds a list"),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 2: the text holds half of a character"),
    ("a.jsonl", GOOD + "true", "line 2: a record must be an object or a string"),
    ("a.jsonl", GOOD + "12", "line 2: a record must be an object or a string"),
    ("a.jsonl", '{"instruction": "Q", "output": "A", "history": ["Hi"]}', "line 1: the history must be a list of"),
    ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: every message needs"),
    ("a.jsonl", '{"messages": [{"role": "robot", "content": "a"}]}', "line 1: the role 'robot'"),
    ("a.jsonl", GOOD + '{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "line 2: .* more than 100 levels"),
    ("a.json", '{"title": "My first story", "parts": ["It was late."]}', "fields are 'title', 'parts'"),
    ("a.csv", "article,ar,en\n1,ذهب الولد مسرعا,The boy ran off.\n", "fields are 'article', 'ar', 'en'"),
    ("a.json", "[" * 100_000, "line 1: .* more than 100 levels"),
    ("a.jsonl", json.dumps({"prompt": "a" * 10**6, "completion": "b"}), "line 1: .* may have 1,000,000 characters"),
    ("a.json", f"[\n{GOOD},", "the file ends before its array does"),
    ("a.json", f"[\n{GOOD}{GOOD}]", "line 3: .* a comma is missing"),
    ("a.csv", 'id,text\n1,"two\nlines"\n2,"open\n3,x\n', "a.csv, line 4: a quote is left open"),
    ("a.csv", "id,text\n1,fine\n2,one, two\n", "line 3: 3 cells under a header of 2"),
    ("a.csv", "id,text\n1,fine\n2\n", "line 3: the record lacks 'text'"),
    ("a.csv", "id,text\n", "there is no text"),
    ("a.txt", "", "there is no text"),
    ("a.txt", "\n".join(TEXTS).encode() + b"\n\xff", "a.txt, line 8: not valid UTF-8"),
    ("a.txt", b"a\n" * files._HEAD + "قصة".encode("cp1256"), f"line {files._HEAD + 1}: not valid UTF-8"),
    ("a.txt", random.Random(0).randbytes(2000), "binary data"),
    ("a.txt", bytes(range(128)) * 9, "binary data"),
    ("a.txt", b"text " * 9000 + b"\0", "binary data"),
    ("a.csv", BINARY_FORMS["a.xlsx"], "binary data"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "gzip data is damaged"),
    ("a.xlsx", BINARY_FORMS["a.xlsx"][:900], "not an xlsx workbook"),
    ("a.parquet", BINARY_FORMS["a.parquet"][:-9], "not a Parquet file"),
    ("a.ZIP", b"PK", "unpack it"),
    ("a.docx", b"PK", r"save it as plain text \(.txt\)"),
    ("a.pdf", b"%PDF", r"convert it to plain text \(.txt\)"),
]


@pytest.mark.parametrize("name, content, message", BROKEN, ids=[message for *_, message in BROKEN])
def test_a_broken_file_is_refused_in_one_line(write, name, content, message):
    with pytest.raises(RuqLMError, match=message) as caught:
        read(write(name, content))
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_every_source_is_checked_before_any_is_read(write, tmp_path):
    good = write("a.txt", "text")
    with pytest.raises(RuqLMError, match="no such file"):
        next(read_documents([good, tmp_path / "absent.txt"]))
    with pytest.raises(RuqLMError, match=r"book\.pdf: .* convert"):
        next(read_documents([good, write("books/book.pdf", b"%PDF").parent]))
