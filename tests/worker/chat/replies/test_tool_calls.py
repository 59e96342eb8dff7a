"""A call is returned only if it is whole and its schema accepts it."""

import json
import socket
from decimal import Decimal

import pytest

import kvgraft
from kvgraft_worker import Prompt
from kvgraft_worker.chat.replies import values
from kvgraft_worker.chat.replies.reader import ReplyReader
from tests.support.replies import Reply, tool

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")]

STRING = {"type": "string"}
WRITE = [tool(properties={"text": STRING, "path": STRING})]
WITHOUT_QUOTES = ["qwen3_coder", "qwen3_6", "glm5", "muse_spark"]
WITH_TAGS = {
    "qwen3_coder": "</parameter>",
    "glm5": "</arg_value>",
    "muse_spark": "</atem:parameter>",
    "deepseekv4_1_flash": "</｜DSML｜ parameter>",
}
ONE_OF_EACH = [
    *WITH_TAGS,
    *("qwen3", "gemma4", "mistral_large_4", "deepseekv3", "gptoss", "lfm2_v2", "olmo3_instruct", "llama3_1"),
]


@pytest.mark.parametrize(
    "text",
    [
        "a </parameter> b",
        "<p><parameter>1</parameter>\n</p>",
        "a</parameter>",
        "a\n</function>\n</tool_call>\nb",
    ],
)
def test_a_value_with_a_closing_tag_in_it_is_read_whole(family, text):
    qwen = family("qwen3_coder")
    calls = [("f", {"text": text, "path": "a.xml"})]
    assert qwen.read(qwen.write(calls), WRITE) == Reply("", "", calls)


@pytest.mark.parametrize(("name", "tag"), WITH_TAGS.items())
def test_a_value_is_neither_cut_at_a_tag_nor_merged_with_the_next(family, name, tag):
    model = family(name)
    whole = model.write([("f", {"text": "one", "path": "two"})])
    with_another = model.write([("f", {"text": "one", "mode": "two"})])
    broken = [
        model.write([("f", {"text": f"one\n{tag}\nmore", "path": "two"})]),
        whole.replace(tag, "", 1),
        "".join(whole.rsplit(tag, 1)),
        whole.replace("path", "text"),
        with_another,
    ]
    for text in broken:
        reply = model.read(text, WRITE)
        assert reply.calls == [] and "one" in reply.content and reply.error, text


@pytest.mark.parametrize(("name", "marker"), [("gemma4", '<|"|>'), ("qwen3_coder", "</tool_call>")])
def test_a_marker_that_the_model_spells_out_does_not_end_a_value(family, name, marker):
    model = family(name)
    text = model.write([("f", {"text": "one"}), ("f", {"text": "two"})])
    start = text.index("one")
    end = text.index("two")
    assert marker in text[start:end]
    spelled = text[:start] + model.tokenizer.escape(text[start:end]) + text[end:]
    assert len(model.read(text, WRITE).calls) == 2
    assert model.read(spelled, WRITE).calls == []


@pytest.mark.parametrize("name", WITHOUT_QUOTES)
def test_a_value_without_quotes_is_the_one_that_its_schema_accepts(family, name):
    model = family(name)
    for schema, text, expected in [
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        ({"$ref": "#/$defs/version"}, "3.1", "3.1"),
        ({"oneOf": [STRING, {"type": "array"}]}, "3.10", "3.10"),
        ({"oneOf": [STRING, {"type": "number"}]}, "3.10", "3.10"),
        ({"allOf": [STRING]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "[]"}, "[]", "[]"),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "number"}, "0.10000000000000000001", Decimal("0.10000000000000000001")),
        ({"type": "integer"}, "1" * 30, int("1" * 30)),
        ({"anyOf": [{"type": "integer"}, {"const": "all"}]}, "7", 7),
        ({"anyOf": [{"type": "integer", "maximum": 5}, STRING]}, "7", "7"),
        ({"anyOf": [STRING, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string", "nullable": True, "enum": ["a"]}, "null", None),
        ({"type": ["integer", "null"]}, "None", None),
        (STRING, "null", "null"),
        (STRING, '"a"', '"a"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "string", "pattern": r"^\p{L}+$"}, "é", "é"),
    ]:
        tools = [tool(properties={"value": schema}, **{"$defs": {"version": STRING}})]
        reply = model.read(model.write([("f", {"value": text})]), tools)
        assert repr(reply.calls) == repr([("f", {"value": expected})]), (schema, text, reply.error)


def test_the_whole_schema_decides_each_value(family):
    qwen = family("qwen3_coder")
    text = qwen.write([("f", {"kind": "name", "value": "7"})])
    named = {"properties": {"kind": {"const": "name"}, "value": STRING}}
    numbered = {"properties": {"kind": {"const": "number"}, "value": {"type": "integer"}}}
    for schema in (
        {"oneOf": [numbered, named]},
        {"$ref": "#/definitions/named", "definitions": {"named": named}},
        {"additionalProperties": STRING},
        {"properties": {"kind": STRING}, "patternProperties": {"^val": STRING}},
        {"properties": {"kind": STRING}, "additionalProperties": STRING},
        {"$schema": "http://json-schema.org/draft-07/schema#", **named},
    ):
        assert qwen.read(text, [tool(**schema)]).calls == [("f", {"kind": "name", "value": "7"})], schema


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_call_that_its_schema_rejects_stays_in_the_content(family, name):
    model = family(name)
    properties = {"shelf": {"type": "integer", "minimum": 1}, "order": {"enum": ["up", "down"]}}
    tools = [tool(properties=properties, required=["shelf"], additionalProperties=False)]
    good = ("f", {"shelf": 2, "order": "up"})
    assert model.read(model.write([good]), tools).calls == [good]
    for call, cause in [
        (("f", {"shelf": "top"}), "arguments/shelf"),
        (("f", {"shelf": 0}), "minimum"),
        (("f", {"shelf": 2, "order": "sideways"}), "arguments/order"),
        (("f", {"order": "up"}), "required"),
        (("f", {"shelf": 2, "other": 1}), "other"),
        (("g", {"shelf": 2}), "no tool named 'g'"),
    ]:
        reply = model.read(model.write([call]), tools)
        assert reply.calls == [] and call[0] in reply.content and cause in reply.error, call


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": 1, "a": 2}',
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a": "\\ud800"}',
        '{"a": 1}}, "b": 2',
        "[" * 5000,
        "[1]",
    ],
    ids=lambda text: text[:20],
)
def test_json_that_has_no_one_meaning_is_no_call(family, arguments):
    reply = family("qwen3").read(
        f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>', [tool()]
    )
    assert reply.calls == [] and reply.error


def test_a_number_keeps_every_digit(family):
    arguments = '{"a": 0.12345678901234567890123, "b": 123456789012345678901234567890}'
    reply = family("qwen3").read(
        f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>', [tool()]
    )
    assert values.to_json(reply.calls[0][1]) == arguments


def test_text_around_calls_and_a_mention_of_their_tag_are_content(family):
    qwen = family("qwen3")
    call = qwen.write([("f", {})])
    reply = qwen.read(f"First.\n{call}\nThen.\n{call}", [tool()])
    assert (reply.content.split(), reply.calls) == (["First.", "Then."], [("f", {})] * 2)
    reply = qwen.read(f"I use <tool_call> for that.\n{call}", [tool()])
    assert reply.content.endswith("for that.") and reply.calls == [("f", {})]


def test_the_answer_after_a_drafted_call_is_streamed(family):
    qwen = family("qwen3")
    reader = ReplyReader(qwen.tokenizer, Prompt([[5]]), [tool()], qwen.tool_calls)
    tokens = qwen.tokenizer.encode_rendered(f"<think>{qwen.write([('f', {})])}</think>Twelve.")
    pieces = [piece for token in tokens for piece in reader.add(token)]
    assert "".join(text for field, text in pieces if field == "content") == "Twelve."


def test_a_schema_never_causes_a_fetch(family, tmp_path):
    qwen = family("qwen3")
    call = qwen.write([("f", {"a": "b"})])
    (tmp_path / "string.json").write_text(json.dumps(STRING))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        site = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        for schema in (
            {"properties": {"a": {"$ref": f"{site}string.json"}}},
            {"properties": {"a": {"$ref": (tmp_path / "string.json").as_uri()}}},
            {"properties": {"a": {"$dynamicRef": f"{site}string.json"}}},
            {"properties": {"a": {"$ref": "string.json"}}, "$id": site},
            {"$schema": f"{site}string.json"},
        ):
            with pytest.raises(kvgraft.InvalidInput, match="no \\$ref to another document"):
                qwen.tool_calls.check([tool(**schema)])
            assert qwen.read(call, [tool(**schema)]).calls == []
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_schema_that_would_take_for_ever_is_stopped(family):
    qwen = family("qwen3")
    call = qwen.write([("f", {"a": "b"})])
    twice = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    costly = tool(properties={"a": {"$ref": "#/$defs/d0"}}, **{"$defs": twice | {"d60": STRING}})
    reply = qwen.read(call, [costly])
    assert reply.calls == [] and "make them simpler" in reply.error
    assert qwen.read(call, [tool()]).calls == [("f", {"a": "b"})]


def test_a_tokenizers_own_parser_does_not_cut_a_value(published, family):
    parser = published.response_template("qwen3")
    parser["fields"]["tool_calls"] |= {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    plain = [("f", {"text": "one"})]
    hostile = [("f", {"text": " one </parameter> two"})]
    qwen = family("qwen3_coder", response_template=parser)
    texts = [qwen.write(calls) for calls in (plain, hostile)]
    assert [qwen.read(text, WRITE).calls for text in texts] == [plain, hostile]
    qwen.tool_calls.syntax = None  # As for a model whose form only its own parser knows.
    assert [qwen.read(text, WRITE).calls for text in texts] == [plain, []]


def test_a_form_that_only_the_tokenizer_knows_is_judged_by_the_schema(published, family):
    parser = published.response_template("qwen3")
    parser["fields"]["tool_calls"] |= {"open_pattern": "<ask>", "close_pattern": "</ask>"}
    model = family("inkling", response_template=parser)
    call = '<ask>{"name": "f", "arguments": {"text": "one"}}</ask>'
    assert model.read(call, WRITE) == Reply("", "", [("f", {"text": "one"})])
    for bad in (call.replace('"one"', "1"), call.replace("one", "</ask>"), call[:30]):
        reply = model.read(bad, WRITE)
        assert reply.calls == [] and '"name": "f"' in reply.content and reply.error, bad


def assert_no_call(model, text, tools=WRITE):
    reply = model.read(text, tools)
    assert reply.calls == [] and reply.error, text


@pytest.mark.parametrize("name", ["llama3_1", "mistral_large_4", "gptoss"])
def test_json_that_a_bare_quote_ends_too_early_is_no_call(family, name):
    model = family(name)
    whole = model.write([("f", {"text": "one"})])
    early = whole[whole.index("one") :]
    for rest in (f" and {early}", " more}", ' more"'):
        assert_no_call(model, whole + rest)
    assert model.read(whole + "\nDone.", WRITE).calls == [("f", {"text": "one"})]


@pytest.mark.parametrize(
    "tag", ["<parameter path>", '<parameter name="path">', "<parameter=path>", "<function=f>"]
)
def test_a_value_with_an_opening_tag_in_it_is_no_call(family, tag):
    qwen = family("qwen3_coder")
    assert_no_call(qwen, qwen.write([("f", {"text": f"one\n{tag}\ntwo"})]))


@pytest.mark.parametrize(("name", "form"), [("qwen3", "<tool_call>{%s}</tool_call>"), ("llama3_1", "{%s}")])
def test_an_argument_beside_the_name_is_never_dropped(family, name, form):
    model = family(name)
    tools = [tool(properties={"id": {}, "type": {}})]
    for beside in ('"id": "7"', '"type": "cat"'):
        assert_no_call(model, form % f'"name": "f", {beside}', tools)
        assert_no_call(model, form % f'"name": "f", "arguments": {{}}, {beside}', tools)
    labelled = form % '"name": "f", "arguments": {"text": "a"}, "id": "call_1", "type": "function"'
    assert model.read(labelled, WRITE).calls == [("f", {"text": "a"})]


@pytest.mark.parametrize("name", [*WITH_TAGS, "gemma4"])
def test_a_key_with_quotes_or_spaces_around_it_is_never_returned_so(family, name):
    model = family(name)
    whole = model.write([("f", {"path": "one"})])
    for key in ('"path"', "'path'", " path", "path "):
        reply = model.read(whole.replace("path", key), WRITE)
        assert reply.calls == [("f", {"path": "one"})] or (reply.calls == [] and reply.error), key


@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH if name != "llama3_1"])
def test_a_call_that_is_broken_at_its_start_is_reported(family, name):
    model = family(name)
    syntax = model.tool_calls.syntax
    whole = model.write([("f", {"text": "one"})])
    garbled = whole.replace(syntax.opener, syntax.opener + "?! ", 1)
    for text in (garbled, f"Sure. {garbled}", f"{garbled}\n{whole}", syntax.opener):
        assert_no_call(model, text)
    if syntax.closer:
        assert_no_call(model, whole.removeprefix(syntax.opener))
    if name != "gptoss":
        assert model.read(f"<think>Maybe\n{garbled}\n</think>{whole}", WRITE).calls == [
            ("f", {"text": "one"})
        ]


def test_llamas_tag_without_a_call_is_reported(family):
    llama = family("llama3_1")
    assert_no_call(llama, '<|python_tag|>f(text="one")')
    assert llama.read("<|python_tag|>" + llama.write([("f", {})]), WRITE).calls == [("f", {})]
    assert llama.read('{"city": "Oslo"}', WRITE) == Reply('{"city": "Oslo"}', "", [])


def test_a_call_in_a_code_fence_is_reported_and_not_returned(family):
    qwen = family("qwen3")
    call = qwen.write([("f", {})])
    assert_no_call(qwen, f"It looks like this:\n```xml\n{call}\n```")
    assert_no_call(qwen, '<tool_call>\n```json\n{"name": "f", "arguments": {}}\n```\n</tool_call>')
    assert qwen.read(f"```sh\nls\n```\n{call}", WRITE).calls == [("f", {})]


def judged(model, value, schema, **root):
    return model.read(model.write([("f", {"value": value})]), [tool(properties={"value": schema}, **root)])


def test_nullable_allows_null_beside_any_schema(family):
    qwen = family("qwen3")
    record = {"type": "object", "properties": {"size": {"type": "integer"}}, "nullable": True}
    root = {"$defs": {"name": STRING, "record": record}}
    for schema, good, bad in [
        ({"$ref": "#/$defs/name"}, "a", 1),
        ({"allOf": [STRING]}, "a", 1),
        ({"oneOf": [STRING, {"type": "array"}]}, "a", 1),
        ({"type": ["string", "array"]}, "a", 1),
        ({"enum": ["a"]}, "a", "b"),
        ({"const": {"type": "string", "nullable": True}}, {"type": "string", "nullable": True}, "a"),
        ({"$ref": "#/$defs/record/properties/size"}, 1, "a"),
    ]:
        replies = [judged(qwen, value, schema | {"nullable": True}, **root) for value in (None, good, bad)]
        assert [len(reply.calls) for reply in replies] == [1, 1, 0], schema
    assert 'arguments/value/size: "a" is not of type' in judged(qwen, {"size": "a"}, record).error


def test_the_error_for_a_schema_that_is_not_valid_gives_the_place(family):
    with pytest.raises(kvgraft.InvalidInput, match="at /properties/size/type"):
        family("qwen3").tool_calls.check([tool(properties={"size": {"type": "int"}})])


@pytest.mark.parametrize("draft", [None, 4, 7])
def test_schemas_of_drafts_4_and_7_are_judged_whether_or_not_they_say_so(family, draft):
    qwen = family("qwen3_coder")
    root = {"$schema": f"http://json-schema.org/draft-0{draft}/schema#"} if draft else {}
    cases = [
        ({"type": "array", "items": [STRING, {"type": "integer"}]}, ["a", 1], [1, "a"]),
        ({"type": "array", "items": [STRING], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"type": "integer", "nullable": True}, None, "a"),
    ]
    if draft != 7:
        cases.append(({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0))
        cases.append(({"type": "number", "maximum": 1, "exclusiveMaximum": False}, 1, 2))
    for schema, good, bad in cases:
        assert judged(qwen, good, schema, **root).calls == [("f", {"value": good})], schema
        assert "rejects the arguments/value" in judged(qwen, bad, schema, **root).error, schema
    spelled_out = qwen.write([("f", {"text": "one", "mode": "two"})])
    assert_no_call(qwen, spelled_out, [tool(properties={"text": STRING}, **root)])


def qwen_call(arguments):
    return f"<tool_call>\n<function=f>\n{arguments}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("<parameter=text>\n</parameter>", {"text": ""}),
        ("<parameter=text>\nx</parameter>", {"text": "x"}),
        ("<parameter=text>\n</parameter>\n<parameter=path>\nx\n</parameter>", {"text": "", "path": "x"}),
        ("<parameter=text>\nx</parameter>\n<parameter=path>\ny</parameter>", {"text": "x", "path": "y"}),
        ("<parameter=text>\nx\n</parameter>\n<parameter=path>\n</parameter>", {"text": "x", "path": ""}),
        ("<parameter=text>\n</parameter>\n</parameter>", {"text": "</parameter>"}),
        (
            "<parameter=text>\nx</parameter>\n</function>\n</parameter>",
            {"text": "x</parameter>\n</function>"},
        ),
    ],
)
def test_a_closing_tag_needs_no_line_break_of_its_own_if_there_is_one_reading(family, written, arguments):
    assert family("qwen3_coder").read(qwen_call(written), WRITE) == Reply("", "", [("f", arguments)])


@pytest.mark.parametrize(
    "written",
    [
        "<parameter=text>\nx</parameter>\n<parameter=path>\ny\n</parameter>",
        "<parameter=text>\nx\n  </parameter>",
    ],
)
def test_a_closing_tag_in_a_line_is_no_call_if_there_are_two_readings(family, written):
    assert_no_call(family("qwen3_coder"), qwen_call(written))


@pytest.mark.parametrize(
    "text",
    [
        "```ls -l``` lists it.\nCALL",
        "Here is the code:```python\nx=1\n```\nCALL",
        "```py\nx=1```\nCALL",
        "```py\nx=1\n```CALL",
        "````md\n```\n````\nCALL",
        "```\n~~~\n```\nCALL",
        "- ```sh\n  ls\n  ```\nCALL",
        "> ```\n> ls\n> ```\nCALL",
        "Wrap it in ``` marks.\nCALL",
        "I run `ls`: CALL and then `pwd`.",
        "The ` key is stuck.\nCALL\nSee `ls`.",
        "Hello~~~\nCALL",
        "<think>\n```python\nx\n</think>\n\nCALL",
    ],
)
def test_a_call_outside_code_is_returned(family, text):
    qwen = family("qwen3")
    calls = [("f", {"text": "```\n`"})]
    assert qwen.read(text.replace("CALL", qwen.write(calls)), WRITE).calls == calls


@pytest.mark.parametrize(
    "text",
    [
        "````md\n```\nCALL\n```\n````",
        "~~~\n```\nCALL\n```\n~~~",
        "1. Example:\n- ```xml\nCALL\n  ```",
        "1. ~~~\nCALL\n~~~",
        "> ```\n> CALL\n> ```",
        "Like this:```xml\nCALL\n```",
        "Like this: ~~~xml\nCALL\n~~~",
        "```CALL```",
        "Write `CALL` to call it.",
        "Write `` a ` CALL `` to call it.",
        "Write `\nCALL\n` to call it.",
        "Write `CALL",
        "CALL\nAnother would be:\n```\nCALL\n```",
    ],
)
def test_a_call_in_code_is_an_example(family, text):
    qwen = family("qwen3")
    reply = qwen.read(text.replace("CALL", qwen.write([("f", {})])), WRITE)
    assert reply.calls == [] and "only an example" in reply.error


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[+-\d]+$", "+-1", "."),
        (r"^(?!-)[a-c\s-_]+$", "b -_", "-b"),
        (r"^[^[\]]+$", "a", "a["),
        (r"^[^\0]*$", "a", "\0"),
        (r"^[^]{2}$", "a\n", "a"),
        (r"^{\w+}$", "{a}", "a"),
    ],
)
def test_a_pattern_means_what_it_does_in_javascript(family, pattern, good, bad):
    qwen = family("qwen3")
    assert judged(qwen, good, {"pattern": pattern}).calls == [("f", {"value": good})]
    assert "rejects" in judged(qwen, bad, {"pattern": pattern}).error
    keyed = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    assert judged(qwen, {good: 1}, keyed).calls and not judged(qwen, {bad: 1}, keyed).calls


def test_a_broken_pattern_is_refused_by_its_place_and_not_as_a_reference(family):
    with pytest.raises(kvgraft.InvalidInput, match="/properties/a/pattern") as refused:
        family("qwen3").tool_calls.check([tool(properties={"a": {"pattern": "[z-a]("}})])
    assert "$ref" not in str(refused.value)


@pytest.mark.parametrize("name", [*WITH_TAGS, "gemma4", "lfm2_v2"])
def test_two_texts_that_spell_out_a_calls_end_and_the_next_start_give_no_cut_call(family, name):
    model = family(name)
    start, end = model.write([("f", {"text": "VALUE"})]).split("VALUE")
    calls = [("f", {"text": f"a{end}b", "path": f"c{start}d"})]
    reply = model.read(model.write(calls), WRITE)
    assert reply.calls == calls or (reply.calls == [] and reply.error)
