import csv
import io
import json
from pathlib import Path

import pytest

import kvgraft
from kvgraft_worker.library import Problem
from kvgraft_worker.library.problems import read

PROGRAM = 'def solve(a, b):\n    """Café; or, tea."""\n    return a + b'
RECORDS = [
    {"question": "What is 2, plus 3?", "program": PROGRAM, "arguments": [2, 3], "answer": 5},
    {"question": "Say ½; twice", "program": "def solve():\n    return 0.5", "arguments": [], "answer": 0.5},
]
WANTED = [Problem(r["question"], r["program"], tuple(r["arguments"]), str(r["answer"])) for r in RECORDS]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def table(delimiter=",", header=("question", "program", "arguments", "answer")):
    out = io.StringIO()
    rows = ([r["question"], r["program"], json.dumps(r["arguments"]), r["answer"]] for r in RECORDS)
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def load(content, encoding="utf-8"):
    Path("entries").write_bytes(content.encode(encoding))
    return read("entries")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\n" + LINES.replace("\n", ",\n\n") + "\n\n",
        LINES.replace('"question"', '"Problem"'),
        json.dumps(RECORDS, indent=2),
        json.dumps({"entries": RECORDS}),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        table(),
        table("\t"),
        "sep=;\n" + table(";"),
        f"```csv\n{table()}```\n",
        "Our problems;;;\n\n" + table(";", (" Question", "PROGRAM", "Arguments ", "Answer")) + ";;;\n\n",
        table().replace('"[2, 3]"', '"(2, 3)"'),
    ],
)
def test_files_as_people_save_them_load_the_same(content, line_end, encoding):
    assert [row.problem for row in load(content.replace("\n", line_end), encoding)] == WANTED


def test_a_bad_entry_is_named_by_its_line_and_the_rest_go_on():
    good = LINES.split("\n")[0]
    lines = [
        good,
        "",
        '{"question": "cut',
        "[1]",
        '{"answer": 1}',
        '{"question": "x", "arguments": "3, 4"}',
        good,
    ]
    found = [(row.line, row.fault[:22]) for row in load("\n".join(lines))]
    assert found == [
        (1, ""),
        (3, "it is not valid JSON: "),
        (4, "an entry must be an ob"),
        (5, "the question is missin"),
        (6, "the arguments must be "),
        (7, ""),
    ]
    assert [row.line for row in load(json.dumps(RECORDS, indent=1))] == [2, 11]
    rows = load(table() + "Too, many,cells,[],1\n")
    assert [row.line for row in rows] == [2, 5, 7] and "more cells" in rows[-1].fault


def test_a_quoted_cell_may_end_in_another_delimiter():
    [row] = load('question;program;arguments;answer\nList;"def solve(a):\n    return a,";[1];"1,"\n')
    assert not row.fault and row.line == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no entries"),
        ("[]", "no entries"),
        (json.dumps(RECORDS)[:-9], "not valid JSON"),
        ("a,b\n1,2\n", "header"),
        ("question,answer,Answer\nx,1,2\n", "two answer columns"),
        ('question,answer\n"open,1\nnext,2\n', "unclosed quote"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(content, words):
    with pytest.raises(kvgraft.InvalidInput, match=words):
        load(content)


@pytest.mark.parametrize(
    ("arguments", "answer", "meanings"),
    [
        ("1 234,5", "−1.234,50", [((1234.5,), "-1234.50")]),
        ('"1,234.5; 2"', "007", [((1234.5, 2), "007")]),
        ("1" + ".000" * 12, "1e5", [((10**36,), "1e5")]),
        ("1", "1 234.567", [((1,), "1 234.567")]),
        ("1", "31.12.2024", [((1,), "31.12.2024")]),
        ("1", "−3.600", [((1,), "−3.600"), ((1,), "-3600")]),
        ("100,200,300", "1", [((100, 200, 300), "1"), ((100200300,), "1")]),
    ],
)
def test_a_spreadsheets_number_has_each_meaning_that_a_locale_gives_it(arguments, answer, meanings):
    [row] = load(f"question;arguments;answer\nWhy?;{arguments};{answer}\n")
    assert [(problem.arguments, problem.answer) for problem in row.readings] == meanings
