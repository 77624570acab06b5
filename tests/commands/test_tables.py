import csv
import gzip
import json

import pytest

from structgen.commands.files import InputError
from structgen.commands.rows import read_rows
from structgen.commands.templates import Template

TEMPLATE = 'As {{"a": 1}}, classify: {text} ({home town})'
HEADER = ["id", "text", "temperature", "home town"]
CELLS = [
    ["007", 'Said "no", {twice} {{and}} {id}; \\1 %s', "hot", "Zürich"],
    ["b", "# Two\nlines\tof text", "21", "null"],
]
PROMPTS = [(key, f'As {{"a": 1}}, classify: {text} ({town})') for key, text, _, town in CELLS]
DIGITS = ("--regex", "[0-9]{3}")


def save(path, rows, encoding="utf-8", before="", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(before)
        csv.writer(file, **dialect).writerows(rows)
    return path


def read(path, template=TEMPLATE):
    rows = read_rows(str(path), template and Template(template))
    return [(row.id, row.error or row.fields["prompt"]) for row in rows]


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"encoding": "utf-8-sig", "delimiter": ";"},
        {"encoding": "utf-16", "delimiter": "\t"},
        {"delimiter": ";", "before": "sep=;\r\n"},
        {"before": "Reviews,,,\r\nExported:,today,,\r\n,,,\r\n"},
        {"quoting": csv.QUOTE_ALL, "lineterminator": "\r"},
    ],
    ids=str,
)
def test_a_table_as_spreadsheets_save_it(tmp_path, how):
    header = ["ID", "Text ", "in\ndegrees", "Home\xa0Town", ""]
    rows = [header, CELLS[0], [""] * 4, header, [*CELLS[1], ""], []]
    assert read(save(tmp_path / "rows.txt", rows, **how)) == PROMPTS


def test_json_lines_are_a_table_too(tmp_path):
    rows = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
    rows += [{"id": 3, "text": {"é": [True]}, "home town": None}, {"id": 4, "text": ""}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read(tmp_path / "rows.jsonl") == [
        *PROMPTS,
        (3, 'As {"a": 1}, classify: {"é": [true]} ()'),
        (4, "there is no column 'home town'; the columns are 'id', 'text'"),
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\nOne, two; three\n"a ""b"""\ntext', ["One, two; three", 'a "b"', "text"]),
        ('n\ttext\n1\t"Great" film\n2\t"Open\n3\t5" nail', ['"Great" film', '"Open', '5" nail']),
        ('n, text\n1, "a, b"', ["a, b"]),
        ('n,text\n1,"Open\n2,next', ["a quote is out of place", "next"]),
        ("n,text\n1,a, b\n2\n3,c", ["has 3 cells", "has 1 cell and", "c"]),
        ("n,text,stars\n1,Good, but slow,\n2,b,5", ["has 4 cells", "b"]),
        ("n,text,stars\n1,1,200,\n2,b,5", ["has 4 cells", "b"]),
        ("n,text,\n1,Good, but slow\n2,b,note", ["has 3 cells", "b"]),
        ("n,name,text,stars\n1,Great,5\n2,Bo,b,", ["has 3 cells", "b"]),
        ("n,text\n1,a,\n2,b,\n3,c, d,\n4,e,f\n5,g,", ["a", "b", "has 4 cells", "has 3 cells", "g"]),
        ('n\ttext\n1\t"Open\n2\tb\n3\tnail, 5"', ['"Open', "b", 'nail, 5"']),
        ('text\tn\n"Open\t1\nnail, 5"\t2', ['"Open', 'nail, 5"']),
        ('text\tsize\n"Open\t5"', ['"Open']),
        ('n\ttext\n1\t"Two\nlines"\n2\tb', ["Two\nlines", "b"]),
        ("n,text\n1,Zürich\n2,Oslo".encode("cp1252"), ["not valid UTF-8", "Oslo"]),
        ("n,text\n1," + "long " * 10**5, ["long " * 10**5]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_row_is_read_or_told_why_not(tmp_path, content, expected):
    (tmp_path / "rows.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_rows(str(tmp_path / "rows.csv"), Template("{text}"))
    for row, wanted in zip(rows, expected, strict=True):
        assert (
            len(wanted) > 5 and wanted in row.error if row.error else row.fields["prompt"] == wanted
        )


@pytest.mark.parametrize(
    "content",
    [
        "Review,,\nid,review,stars\n1,a,5\n2,b,4",
        "Review\nname,review,stars\nx,a,5\ny,b,4",
        "review;;\nExported;today;\n;;\nname;review;2024\nx;a;5\ny;b;4",
        ",Review,\nname,review,stars\nx,a,5\ny,b,4",
        "Sheet:,Review\nid,review\n1,a\n2,b",
        "Review\tQ3\t\n\nid\treview\tstars\n1\ta\t5\n2\tb\t4",
        # Here the first line is the header, and a row happens to hold a column's name.
        ",kind,review\n0,review,a\n1,other,b",
        "id,Review,kind\nx,a,review\ny,b,review",
        "who,review,kind\nx,a,review\ny,b,other",
        ",review\n0,a\n1,b",
    ],
)
def test_a_title_is_told_from_the_header(tmp_path, content):
    (tmp_path / "rows.csv").write_text(content)
    assert [prompt for _, prompt in read(tmp_path / "rows.csv", "{review}")] == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "line", "prompts"),
    [
        ("Review,Q3,\nname,review,stars\nx,a,5", 2, ["a"]),
        ("Review\nreview\na", 2, ["a"]),
        ("Sheet,Review\n\nname,Review\nx,a", 3, ["a"]),
        ("review\n1,200\n3,400", 1, ["1,200", "3,400"]),
        ("review,,\na,1,2\nb,3,4", 1, ["a", "b"]),
        ("Made by,me\nname,review\nx,a", 2, ["a"]),
    ],
)
def test_a_header_that_cannot_be_told_is_asked_for(tmp_path, content, line, prompts):
    (path := tmp_path / "rows.csv").write_text(content)
    with pytest.raises(InputError, match="--header-line"):
        read(path, "{review}")
    rows = read_rows(str(path), Template("{review}"), header_line=line)
    assert [row.fields["prompt"] for row in rows] == prompts


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("n,text,stars\n1,Good, but slow", "may have been split"),
        ('n,text\n1,"Open\n2,nail 5"', "read as one row"),
        ('text\n"Open\nnail 5"', "read as one row"),
        ('n,text\n1,"Hello\nYes, sure"', None),
        ("n,text,stars\n1, Good, 5", None),
    ],
)
def test_a_row_that_reads_in_two_ways_is_warned_of(tmp_path, content, warning):
    (tmp_path / "rows.csv").write_text(content)
    (row,) = read_rows(str(tmp_path / "rows.csv"), Template("{text}"))
    assert warning in row.warning if warning else row.warning is None


def test_encoding(generate, tmp_path):
    save(tmp_path / "rows.csv", [HEADER, *CELLS], "cp1252", delimiter=";")
    save(tmp_path / "marked.csv", [HEADER, *CELLS], "utf-8-sig")
    for name in ("rows.csv", "marked.csv"):
        rows = read_rows(str(tmp_path / name), Template(TEMPLATE), "cp1252")
        assert [(row.id, row.fields["prompt"]) for row in rows] == PROMPTS
    job = (*DIGITS, "--input", "rows.csv", "--template", TEMPLATE)
    assert "--encoding" in generate(*job)[2]
    assert generate(*job, "--encoding", "cp1252")[0] == 0
    with pytest.raises(SystemExit):
        generate(*job, "--encoding", "base64")


@pytest.mark.parametrize(
    ("content", "template", "message"),
    [
        ("id;kind;body\n1;text;a", "{text}", "line 1: .*no column 'text'.* 'id', 'kind', 'body'"),
        ('{"id": 1, "body": "a"}', "{text}", "line 1: .*no column 'text'.* 'id', 'body'"),
        ("Title\nid,body\n1,a\n2,b, c\n3,d", "{text}", "line 2: .* are 'id', 'body'$"),
        ("Text,,\nid,body,n\n1,a,2", "{text}", "looks like a title.* 'id', 'body', 'n'"),
        ("id,body\n1,a", None, "no column 'prompt'"),
        ("text,text\na,b", "{text}", "columns 1 and 2 are both named 'text'"),
        ("id,text\n", "{text}", "has no rows"),
        (gzip.compress(b"id,text\n1,a", mtime=0), "{text}", "gzip files are not read"),
        ("text\na", '{text} as {"a": 1}', "twice, as {{"),
        ("text\na", "{text} }", "twice, as {{"),
        ("text\na", "Classify", "names no column"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, content, template, message):
    (tmp_path / "rows.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "rows.csv", template)


def records(path):
    return {each["id"]: each for each in map(json.loads, path.read_text().splitlines())}


def test_a_job_gives_what_its_prompts_give_and_resumes_from_another_format(generate, tmp_path):
    cells = [[*row, "a.png"] for row in (*CELLS, ["total", "", "", ""])]
    save(tmp_path / "rows.csv", [[*HEADER, "image"], *cells])
    save(tmp_path / "rows.tsv", [[*HEADER, "image"], *cells], delimiter="\t")
    job = (*DIGITS, "--template", TEMPLATE, "--output", "out.jsonl")
    status, _, err = generate(*job, "--input", "rows.csv")
    assert status == 0 and "line 5: the template's columns are empty" in err
    for key, prompt in PROMPTS:
        assert records(tmp_path / "out.jsonl")[key]["text"] == generate(*DIGITS, prompt)[1].strip()
    assert "3 done in an earlier run" in generate(*job, "--input", "rows.tsv")[2]


def test_quotes_come_from_the_source(generate, tmp_path):
    quote = {"type": "string", "x-quote": True, "minLength": 3, "maxLength": 9}
    job = ("--schema", json.dumps(quote), "--disable-any-whitespace")
    save(tmp_path / "rows.csv", [HEADER, *CELLS])
    table = ("--input", "rows.csv", "--template", "From {home town}", "--source-column", "text")
    assert generate(*job, *table, "--output", "out.jsonl")[0] == 0
    for key, text, _, _ in CELLS:
        assert records(tmp_path / "out.jsonl")[key]["parsed"] in text

    (tmp_path / "source.txt").write_text("abc")
    assert json.loads(generate(*job, "--source-file", "source.txt", "Hi")[1]) == "abc"
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hi", "source": "xyz"}')
    assert json.loads(generate(*job, "--input", "rows.jsonl")[1])["parsed"] == "xyz"
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hi", "source": {"the user\'s": "own"}}')
    assert generate(*DIGITS, "--input", "rows.jsonl")[0] == 0


def test_classify(structgen, tiny_model, tmp_path):
    command = ("classify", "--model", tiny_model, "--in-process", "--label", "red", "--label", "é")
    status, out, _ = structgen(*command, PROMPTS[0][1])
    alone = json.loads(out)
    assert status == 0 and alone["probabilities"][alone["label"]] > 0.5

    save(tmp_path / "rows.csv", [HEADER, *CELLS, ["long", "x y " * 600, "", ""]])
    (tmp_path / "template.txt").write_text(f"{TEMPLATE}\n")
    job = ("--input", "rows.csv", "--template-file", "template.txt", "--output", "out.jsonl")
    assert structgen(*command, *job)[0] == 1
    results = records(tmp_path / "out.jsonl")
    assert results["007"]["probabilities"] == pytest.approx(alone["probabilities"], rel=1e-3)
    assert "max_model_len" in results["long"]["error"]
    assert "3 done in an earlier run" in structgen(*command, *job)[2]
    assert "appears twice" in structgen(*command, "--label", "red", "Hi")[2]


def test_a_joined_file_may_have_the_columns_in_another_order(tmp_path):
    (tmp_path / "rows.csv").write_text("text,id\na,1\nID,Text\n2,b\ntext,id\nc,3\n")
    assert read(tmp_path / "rows.csv", "{text}") == [("1", "a"), ("2", "b"), ("3", "c")]


def test_a_file_that_is_not_in_the_named_encoding_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("id,text\n1,a\n")
    with pytest.raises(InputError, match=r"rows\.csv is not utf-16 text"):
        list(read_rows(str(tmp_path / "rows.csv"), Template("{text}"), "utf-16"))
