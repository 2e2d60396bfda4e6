"""The input of `tartlet map`, as people save it."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tartlet import TartletError
from tartlet.mapping.arguments import Arguments
from tartlet.mapping.tables import read_table

PARAMETERS = {
    "properties": {
        "prompt": {"type": "string"},
        "max_tokens": {"type": "integer"},
        "heat": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "loud": {"type": "boolean"},
        "stop": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["prompt"],
    "additionalProperties": False,
}
ROWS = [{"prompt": "é, a", "max_tokens": 3}, {"prompt": "007"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")

    def read(data, name="rows.csv", parameters=PARAMETERS):
        """Each row's arguments, or its line and what is wrong with it."""
        (path := folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        table, found = read_table(path), []
        arguments = Arguments(table, parameters, {}, [{}])
        for row in table.rows:
            try:
                found.append(arguments.of(row, {}))
            except TartletError as error:
                found.append(f"{row.line}: {error.message}")
        return found

    return read


@pytest.mark.parametrize(
    "data",
    [
        'prompt,max_tokens\n"é, a",3\n007,',
        '\ufeffprompt,max_tokens\r\n\r\n"é, a",3\r\n,\r\n007\r\n\r\n',
        'prompt,max_tokens\r"é, a",3\r007,\r',
        "PROMPT;Max Tokens\né, a;3\n007;\n",
        "prompt\tmaxTokens\né, a\t3\n007\t\n".encode("utf-16"),
        "sep=|\nprompt|max-tokens\né, a|3\n007|\n",
        'prompt, max_tokens\n"é, a", 3\n007, \n',
        ',prompt,max_tokens,\n0,"é, a",3.0,\n1,007,,\n',
        '"a;b;c;d",prompt,max_tokens\nx,"é, a",3\ny,007,\n',
        'prompt,max_tokens\n"é, a",3\n\ufeffprompt,max_tokens\n007,\n',
    ],
)
def test_tables_give_the_same_rows(read, data):
    assert read(data) == ROWS


@pytest.mark.parametrize("name", ["rows.jsonl", "rows"])
def test_json_lines_give_the_same_rows(read, name):
    data = '\ufeff{"Prompt": "é, a", "max_tokens": "3", "gold": 1}\r\n \r\n'
    assert read(data + '\ufeff{"prompt": "007", "max_tokens": null}', name) == ROWS


@settings(deadline=None, max_examples=60)
@given(
    st.lists(st.text('ab ,;"\t\n\u2028é', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_what_the_csv_module_writes_comes_back(read, prompts, delimiter, alone):
    rows = [[text] if alone else [text, "x"] for text in ["prompt", *prompts]]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    assert read(text.getvalue()) == [{"prompt": prompt} for prompt in prompts]


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("heat", "0,125", 0.125),
        ("heat", "1e-3", 0.001),
        ("loud", "TRUE", True),
        ("loud", " no", False),
        ("stop", " a", [" a"]),
        ("stop", '["a", "b"]', ["a", "b"]),
    ],
)
def test_a_cell_takes_its_arguments_type(read, column, cell, value):
    assert read(f"prompt;{column}\nx;{cell}") == [{"prompt": "x", column: value}]


@pytest.mark.parametrize(
    ("column", "line", "words"),
    [
        ("heat", "x;1,000", "heat is '1,000', not a number"),
        ("heat", "x;nan", "not a number"),
        ("max_tokens", "x;1.000", "not a whole number"),
        ("loud", "x;maybe", "not true or false"),
        ("stop", "x;['a']", "not a JSON array"),
        ("stop", "x;y;z", "3 cells, but the header has 2"),
        ("stop", '"x" y;z', "quoted text"),
        ("stop", ";z", "has no prompt"),
    ],
)
def test_a_bad_row_names_its_line_and_cause(read, column, line, words):
    first, bad, last = read(f'prompt;{column}\n"a\nb";\n\n{line}\nc;\n')
    assert (first, last) == ({"prompt": "a\nb"}, {"prompt": "c"})
    assert bad.startswith("5: ") and words in bad


def test_one_column_keeps_its_commas_and_any_length(read):
    texts = ["a, b; c", "x" * 200_000]
    assert read("\n".join(["prompt", *texts])) == [{"prompt": text} for text in texts]


def test_an_inferlet_with_kwargs_takes_every_column(read):
    open_ended = PARAMETERS | {"additionalProperties": True}
    assert read("prompt,gold\na,1", parameters=open_ended) == [{"prompt": "a", "gold": "1"}]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("rows.csv", "", "has no rows"),
        ("rows.csv", "prompt\n", "has no rows"),
        ("rows.csv", "question,gold\na,b", "no field 'prompt'.*'question', 'gold'"),
        ("rows.csv", "My title\nprompt,gold\na,b", "first line must name the columns"),
        ("rows.csv", "prompt,prompt\na,b", "line 1: two columns are named 'prompt'"),
        ("rows.csv", "prompt,Prompt\na,b", "two columns .* stand for prompt"),
        ("rows.csv", 'prompt,gold\n"a,b\nc,d\n', "line 2: a quoted text is not closed"),
        ("rows.csv", "prompt\na\né".encode("cp1252"), "line 3: this is not UTF-8"),
        ("rows.xlsx", b"PK\3\4", "Save it as CSV"),
        ("rows.json", '[\n{"prompt": "a"}\n]', "line 1: this starts a JSON array"),
        ("rows.jsonl", '\n{\n"prompt": "a"\n}', "line 2: .* one whole object"),
    ],
)
def test_a_file_that_cant_be_read_names_the_cause(read, name, data, words):
    with pytest.raises(TartletError, match=words):
        read(data, name)
