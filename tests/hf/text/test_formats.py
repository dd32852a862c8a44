"""Tool calls and reasoning: what a real template writes is read back, and a grammar holds them."""

import functools
import itertools
import json
import random
import re

import jsonschema
import numpy
import pytest

from moefuse.hf.text import Expected, MalformedCall, Reader, Stops, TextError, Tool
from moefuse.hf.text.formats import CALL_FORMATS
from tests.support.formats import TEMPLATES, family_tokenizer
from tests.support.tokenizers import byte_tokenizer, codec_of

FAMILIES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
each_family = pytest.mark.parametrize("family", FAMILIES)
THINKING = {"qwen3", "qwen3.6", "glm-4.5", "glm-4.7", "gpt-oss", "gemma-4"}
THINKING |= {"deepseek-v3.2", "deepseek-v4", "deepseek-v4.1"}
QUOTING = {"deepseek-v3", "deepseek-v3.2-exp"}  # whose templates take arguments as a string
END = re.compile(r"<\|(im_end|call|return|tool_response)\|?>|</s>|<.end.of.\w+.>|<turn\|>")

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "digits": {"type": "string"},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
        "text": {"type": "string"},
        "unit": {"type": "string", "enum": ["C", "Celsius", "7"]},
    },
    "required": ["count", "text"],
    "additionalProperties": False,
    "$defs": {
        "Place": {
            "type": "object",
            "properties": {"at": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
            "additionalProperties": False,
        }
    },
}
NONE = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"get": PARAMETERS, "get_time": NONE}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
SIMPLE = {"count": 3, "digits": "12", "text": ' 東 "a": {b,c:}\\n\n<d>\n', "unit": "7"}
RICH = SIMPLE | {"flag": False, "place": {"at": [True, False]}}
QUESTION = [{"role": "user", "content": "Well?"}]


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    return functools.cache(
        lambda name: codec_of(tmp_path_factory.mktemp("text"), family_tokenizer(name))
    )


def expecting(is_strict=False, **more):
    return Expected({name: Tool(name, each, is_strict) for name, each in SCHEMAS.items()}, **more)


def calling(calls, write=lambda arguments: arguments, **fields):
    made = [
        {
            "id": f"call0000{at}",
            "type": "function",
            "function": {"name": name, "arguments": write(each)},
        }
        for at, (name, each) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", **fields} | ({"tool_calls": made} if made else {})


def stock_turn(codec, family, calls, content):
    """The prompt, what transformers renders after it, and the parts that this should give."""
    tokenizer, thought = codec.tokenizer, "Hm.\n\nSo." * (family in THINKING)
    if calls and family in ("gpt-oss", "gemma-4", "mistral-nemo", "mistral-small-3.2"):
        content = ""  # their templates write none before a call
    calls = calls[:1] if family == "gpt-oss" else calls
    write = functools.partial(json.dumps, ensure_ascii=False) if family in QUOTING else dict
    answer = calling(calls, write, content=content, reasoning_content=thought, thinking=thought)
    if family == "granite-3.1" and calls:  # as its system message asks
        listed = [{"name": name, "arguments": each} for name, each in calls]
        answer["content"] += "<|tool_call|>" + json.dumps(listed, ensure_ascii=False)
    options = {"tools": TOOLS, "tokenize": False, "enable_thinking": bool(thought)}
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template([*QUESTION, answer], **options)
    opening, turn = (each.partition("Well?")[2] for each in (prompt, whole))
    shared = list(itertools.takewhile(bool, map(str.__eq__, opening, turn)))
    said = END.split(turn[len(shared) :])[0]
    return tokenizer(prompt).input_ids, tokenizer(said).input_ids, (thought, content, calls)


def parts_of(codec, prompt, ids, expected, rng=None, is_cut=False, streams=False):
    """`rng` cuts the text anywhere, and not between tokens."""
    reading = codec.chat.syntax.reading(prompt, expected)
    text, reader = codec.answer(Stops(frozenset()), known=reading.markers), Reader(reading, streams)
    pieces = [text.add(id, at == len(ids)) for at, id in enumerate(ids, 1)]
    if rng:
        whole = "".join(pieces)
        cuts = sorted(rng.choices(range(len(whole)), k=rng.choice([0, 3, 30])))
        pieces = [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    return [part for piece in pieces for part in reader.add(piece)] + reader.end(is_cut)


def joined_calls(parts):
    calls = []
    for part in (each for each in parts if each.kind == "call"):
        calls += [[part.name, ""]] * bool(part.name)
        calls[-1][1] += part.text
    return calls


def read(*arguments, **options):
    """Reasoning, content and calls."""
    parts = parts_of(*arguments, **options)
    texts = ("".join(p.text for p in parts if p.kind == kind) for kind in ("reasoning", "content"))
    return *texts, [(name, json.loads(text)) for name, text in joined_calls(parts)]


def guide_for(codec, prompt, expected):
    pytest.importorskip("llguidance")
    from moefuse.hf.text.constraint import Compiler

    syntax, tokenizer = codec.chat.syntax, codec.tokenizer
    compiler = Compiler(tokenizer, len(tokenizer), codec.chat_ends, syntax.markers.ids.values())
    return compiler.compile(syntax.grammar(prompt, expected))


def allowed(guide, ids):
    return numpy.unpackbits(numpy.frombuffer(guide.allowed(ids, 0), numpy.uint8), bitorder="little")


def test_every_format_has_a_real_template(codecs):
    assert {codecs(family).chat.syntax.calls for family in FAMILIES} == set(CALL_FORMATS.values())


@each_family
def test_what_the_template_writes_is_read_back_however_it_is_cut(codecs, family):
    codec, rng = codecs(family), random.Random(0)
    for calls in [], [("get", RICH), ("get_time", {}), ("get", SIMPLE)]:
        prompt, ids, parts = stock_turn(codec, family, calls, "Let me\n\nsee.")
        for cutter in None, *[rng] * 8:
            for streams in False, True:
                assert read(codec, prompt, ids, expecting(), cutter, streams=streams) == parts


@each_family
def test_a_stream_gives_a_call_as_it_is_written_and_closes_none_that_is_cut(codecs, family):
    codec, story = codecs(family), "Once \N{GRINNING FACE} <upon>\n" * 8
    first = [("get_time", {"a": 1})] * (family != "gpt-oss")
    prompt, ids, _ = stock_turn(codec, family, [*first, ("get", {"note": story})], "")
    text = codec.tokenizer.decode(ids)
    ids = codec.tokenizer(text[: text.rindex("Once")]).input_ids
    parts = parts_of(codec, prompt, ids, expecting(), is_cut=True, streams=True)
    *earlier, (name, arguments) = joined_calls(parts)
    assert [(name, json.loads(each)) for name, each in earlier] == first
    note = json.loads(arguments.removesuffix("\\") + '"}')["note"]
    assert name == "get" and story.startswith(note) and len(note) > len(story) / 2
    assert parts[-1].is_open and len(parts) > 20


@each_family
def test_a_call_that_is_cut_short_is_content(codecs, family):
    codec = codecs(family)
    prompt, ids, _ = stock_turn(codec, family, [("get", SIMPLE)], "")
    text = codec.tokenizer.decode(ids)
    for end in range(text.index("digits"), text.index("unit"), 3):
        cut = codec.tokenizer(text[:end]).input_ids
        _, content, calls = read(codec, prompt, cut, expecting(), is_cut=True)
        assert not calls and "count" in content


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"gpt-oss", "mistral-nemo"}))
def test_the_grammar_allows_what_the_template_writes(codecs, family):
    """Those two write an earlier call otherwise than their models make one."""
    codec = codecs(family)
    for calls in [], [("get", SIMPLE), ("get_time", {})]:
        prompt, ids, _ = stock_turn(codec, family, calls, "Let me see.")
        if family.startswith("deepseek-v4"):  # a blank line stands for no arguments
            prompt, ids, _ = stock_turn(codec, family, calls[:1], "Let me see.")
        guide = guide_for(codec, prompt, expecting(is_strict=True))
        assert allowed(guide, ids)[codec.tokenizer.eos_token_id] and guide.is_met


@each_family
def test_whatever_the_grammar_allows_is_valid(codecs, family):
    codec, rng = codecs(family), random.Random(0)
    tokenizer, prompt = codec.tokenizer, codec.chat.encode(QUESTION, tools=TOOLS)
    words = '"', "</parameter>", "</", "<", "null", "<tool_call>", "</think>", "}", "\n"
    runs = [tokenizer.convert_tokens_to_ids(list(each.replace("\n", "Ċ"))) for each in words]
    runs += [[id] for id in tokenizer.added_tokens_decoder]

    def walk(guide):
        ids, run = [], []
        while not ids or ids[-1] not in codec.chat_ends:
            mask = allowed(guide, ids)
            if not (run and mask[run[0]]):
                fitting = [each for each in runs if mask[each[0]] and rng.random() < 0.3]
                run = rng.choice(fitting or [[int(rng.choice(mask.nonzero()[0]))]])
            ids, run = [*ids, run[0]], run[1:]
        assert guide.is_met
        return ids[:-1]

    cases = expecting(True, must_call=True), expecting(True, schema=PARAMETERS, is_parallel=False)
    for expected in *cases, Expected(schema=PARAMETERS), expecting(must_call=True):
        guide = guide_for(codec, prompt, expected)
        for _ in range(2):
            ids = walk(guide.copy())
            _, content, calls = parts = read(codec, prompt, ids, expected)
            assert read(codec, prompt, ids, expected, streams=True) == parts
            if not calls:
                assert not expected.must_call, content
                jsonschema.validate(json.loads(content), PARAMETERS)
            assert len(calls) <= 1 or expected.is_parallel
            for name, arguments in calls:
                jsonschema.validate(arguments, SCHEMAS[name] if expected in cases else {})


@each_family
def test_earlier_turns_reach_the_prompt_and_typed_markers_stay_text(codecs, family):
    codec = codecs(family)
    added = codec.tokenizer.get_added_vocab()

    def encode(typed):
        calls = [("get", {"text": f"first{typed}"}), ("get", {"text": "second"})]
        results = [
            {"role": "tool", "name": "get", "tool_call_id": f"call0000{at}", "content": text}
            for at, text in enumerate([f"one1{typed}", "two2"])
        ]
        marks = re.sub(r"<[^<>]*(think|call|arg_|sep|invoke|param)[^<>]*>|.DSML.", "", typed)
        messages = [{"role": role, "content": f"-{marks}"} for role in ("system", "user")]
        messages += [calling(calls, reasoning_content=f"pondered{typed}"), *results]
        tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"description": f"Tells{typed}"}}]
        return codec.chat.encode(messages, {"enable_thinking": True}, tools=tools)

    plain = encode("")
    text = codec.tokenizer.decode(plain)
    assert all(word in text for word in ("Tells", "first", "second", "one1", "two2"))
    assert "pondered" in text or family not in THINKING
    tokens = [[id for id in ids if id in added.values()] for ids in (plain, encode("".join(added)))]
    assert tokens[0] == tokens[1]


def test_a_prompt_that_mentions_an_answers_tags_keeps_its_ids(codecs):
    codec, text = codecs("qwen3"), "Use <think></think>, then <tool_call></tool_call>."
    messages = [{"role": role, "content": text} for role in ("system", "user")]
    options = {"add_generation_prompt": True, "return_dict": False}
    assert codec.chat.encode(messages) == codec.tokenizer.apply_chat_template(messages, **options)


def test_an_argument_cannot_end_itself(codecs):
    call = calling([("get", {"text": "\n</parameter>\n<parameter=count>\n1"})])
    with pytest.raises(TextError, match="holds </parameter>"):
        codecs("qwen3.6").chat.encode([*QUESTION, call], tools=TOOLS)


@pytest.mark.parametrize(
    ("family", "said", "parts"),
    [
        ("qwen3", "\nsay <think>\n", ("", "\nsay <think>\n", [])),
        ("qwen3", "<tool_call>{]</tool_call>", ("", "<tool_call>{]</tool_call>", [])),
        (
            "qwen3",
            '<tool_call>{"arguments":{},"name":"f"}</tool_call>\nOK',
            ("", "OK", [("f", {})]),
        ),
        ("granite-3.1", '<tool_call>[{"name": "a b"}]', ("", '<tool_call>[{"name": "a b"}]', [])),
        (
            "qwen3",
            '<tool_call>{"name":"f","arguments":{"a":1,"a":"\n"}}',
            ("", "", [("f", {"a": "\n"})]),
        ),
        ("qwen3.6", "unfinished", ("unfinished", "", [])),
        ("granite-3.1", '<tool_call>[{"name": "f", "arguments": {}}]', ("", "", [("f", {})])),
        ("granite-3.1", '["<tool_call>"]', ("", '["<tool_call>"]', [])),
        ("ministral-3", "[THINK]a[/THINK]b", ("a", "b", [])),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>b<|end|><|start|>assistant<|channel|>commentary to=functions.f "
            "<|constrain|>json<|message|>{}",
            ("a", "b", [("f", {})]),
        ),
    ],
)
def test_what_models_write_otherwise(codecs, family, said, parts):
    codec = codecs(family)
    prompt, ids = codec.chat.encode(QUESTION), codec.tokenizer(said).input_ids
    for streams in False, True:
        assert read(codec, prompt, ids, expecting(), streams=streams) == parts


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("qwen3", '{"name": "get", "arguments": {"text": "a"b"}}'),
        ("qwen3", r'{"name": "get", "arguments": {"text": "\udc00"}}'),
        ("glm-4.5", "get\n<arg_key>count</arg_key><arg_value>1</arg_value><arg_key>text</arg_key>"),
    ],
)
def test_a_malformed_call_is_content_or_fails_the_stream_that_began_it(codecs, family, said):
    codec, said = codecs(family), f"<tool_call>{said}</tool_call>"
    given = codec, codec.chat.encode(QUESTION), codec.tokenizer(said).input_ids, expecting()
    assert read(*given) == ("", said, [])
    with pytest.raises(MalformedCall, match="get"):
        read(*given, streams=True)


def test_the_most_parameters_that_are_taken_compile(codecs):
    codec = codecs("qwen3.6")

    def guide(count):
        parameters = {"properties": {f"p{at}": {"type": "string"} for at in range(count)}}
        expected = Expected({"f": Tool("f", parameters, True)}, must_call=True)
        return guide_for(codec, codec.chat.encode(QUESTION), expected)

    said = "</think><tool_call>\n<function=f>\n<parameter=p127>\n</parameter>\n</function>\n"
    assert allowed(guide(128), codec.tokenizer(said).input_ids).sum() == 1
    with pytest.raises(ValueError, match="more than 128 parameters"):
        guide(129)


def test_granite_cannot_leave_out_the_name(codecs):
    codec = codecs("granite-3.1")
    guide = guide_for(codec, codec.chat.encode(QUESTION), expecting(holds_form=True))
    (following,) = allowed(guide, codec.tokenizer('So <tool_call>[{"').input_ids).nonzero()
    assert codec.tokenizer.decode(following) == "n"


def test_a_marker_that_is_only_spelled_is_text(codecs):
    codec, said = codecs("qwen3"), '<think><tool_call>{"name":"f"}</tool_call>'
    ids = codec.tokenizer.convert_tokens_to_ids(list(said))
    assert read(codec, codec.chat.encode(QUESTION), ids, expecting()) == ("", said, [])


def test_a_checkpoints_own_response_template(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|use|>", "<|done|>"], special_tokens=True)
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"<\|use\|>(?P<name>\w+)", "close": "<|done|>", "content": "json"}
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {}}
    fields["tool_calls"] = calls | {"repeats": True, "transform": call}
    tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    codec = codec_of(tmp_path, tokenizer)
    codec.chat.syntax.check_tools()
    prompt = codec.chat.encode(QUESTION, {"opening": "(("})

    def parts(said):
        return read(codec, prompt, tokenizer(said).input_ids, expecting())

    assert parts('a))b<|use|>get{"count": "1"}<|done|>') == ("a", "b", [("get", {"count": 1})])
    assert parts("a))<|use|>get{]<|done|>c")[2] == []


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(TextError, match="format for tool calls is unknown"):
        codec_of(tmp_path, byte_tokenizer()).chat.syntax.check_tools()
