"""From messages to ids: where the template is found, and what users' text can become."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from moefuse import CheckpointError
from moefuse.checkpoints import Checkpoint
from moefuse.hf.text import Chat, Codec, TextError
from moefuse.hf.text.template import Template
from tests.support import mock_hub
from tests.support.tokenizers import END, TEMPLATE, byte_tokenizer, codec_of, piece_tokenizer

PLAIN = "({{ messages[-1].content }})"
PARTS = "({% for part in messages[-1].content %}{{ part.text }}{% endfor %})"
JOINED = "{% for m in messages %}{{ m.content }}{% endfor %}"
ENDED = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"


def holding(template):
    return json.dumps({"chat_template": template})


def codec_with(folder, files):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    for name, text in files.items():
        path = folder / name
        if path.exists():
            text = json.dumps(json.loads(path.read_text()) | json.loads(text))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return codec_of(folder)


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": PLAIN, "tokenizer_config.json": holding(TEMPLATE)},
        {"tokenizer_config.json": holding(PLAIN), "chat_template.json": holding(TEMPLATE)},
        {"tokenizer_config.json": holding([{"name": "default", "template": "\ufeff" + PLAIN}])},
        {"additional_chat_templates/default.jinja": PLAIN},
        {"additional_chat_templates/rag.jinja": TEMPLATE, "chat_template.jinja": PLAIN},
        {"additional_chat_templates/rag.jinja": TEMPLATE, "tokenizer_config.json": holding(PLAIN)},
        {"chat_template.json": holding(PLAIN)},
        {"chat_template.json": holding(PARTS)},
        {"processor_config.json": holding(PLAIN), "chat_template.json": holding(TEMPLATE)},
    ],
    ids="+".join,
)
def test_the_template_is_found_wherever_transformers_keeps_one(tmp_path, files):
    codec = codec_with(tmp_path, files)
    assert codec.tokenizer.decode(codec.encode_prompt("hi")) == "(hi)"


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("chat_template.jinja", "", "is empty"),
        ("chat_template.jinja", "Entry not found", "leaves out the user's text"),
        ("chat_template.jinja", "{{ messages[0].text }}", "leaves out the user's text"),
        ("chat_template.jinja", "\n{% for", "does not parse: line 2"),
        ("chat_template.jinja", "{{ raise_exception('no') }}", "fails: no"),
        ("chat_template.jinja", PLAIN.encode() + b"\xe9", "is not UTF-8"),
        ("tokenizer_config.json", holding(" "), "is empty"),
        ("tokenizer_config.json", holding([{"name": "a", "template": PLAIN}]), "has .* no default"),
        ("chat_template.json", "Entry not found", "is not valid JSON"),
        ("chat_template.json", holding(3), "is not text"),
        ("additional_chat_templates/default.jinja", "404", "leaves out"),
    ],
)
def test_a_template_that_cannot_work_is_refused_by_its_file(tmp_path, name, text, problem):
    with pytest.raises(CheckpointError, match=f"{name} {problem}"):
        codec_with(tmp_path, {name: text})


@pytest.mark.parametrize(
    "files",
    [{"additional_chat_templates/default.jinja": PLAIN}, {"processor_config.json": holding(PLAIN)}],
    ids="+".join,
)
def test_the_template_is_fetched_from_the_hub(tmp_path, monkeypatch, files):
    expected = codec_with(tmp_path / "source", files).encode_prompt("hi")
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(tmp_path / "source")
        assert Codec(Checkpoint(mock_hub.HUB_ID, None)).encode_prompt("hi") == expected


def test_an_adapters_text_files_take_the_place_of_the_models(tmp_path):
    model, adapter, own = tmp_path / "model", tmp_path / "adapter", piece_tokenizer()
    codec_of(model, byte_tokenizer(), temperature=0.5)
    adapter.mkdir()

    def codec(**files):
        for name, fields in files.items():
            (adapter / f"{name}.json").write_text(json.dumps(fields))
        return Codec(Checkpoint(model, None, adapter=adapter))

    plain = codec(adapter_config={})
    assert plain.encode_prompt("a") == plain.tokenizer(f"[user]a{END}[assistant]").input_ids
    settings = {"chat_template": PLAIN, "eos_token": {"content": END}}
    assert codec(tokenizer_config=settings).encode_prompt("a") == plain.tokenizer("(a)").input_ids
    with pytest.raises(CheckpointError, match="another eos_token"):
        codec(tokenizer_config={"eos_token": "a"})
    own.save_pretrained(adapter)
    whole = codec(generation_config={"temperature": 0.25})
    assert whole.encode_prompt("a") == own(f"[user]a{END}[assistant]").input_ids
    assert (whole.defaults.ends, whole.defaults.sampling.temperature) == ({own.eos_token_id}, 0.25)


def test_the_tokenizers_own_length_limit_stops_nothing(tmp_path):
    settings = json.dumps({"chat_template": PLAIN, "model_max_length": "2"})
    assert len(codec_with(tmp_path, {"tokenizer_config.json": settings}).encode_prompt("hi")) == 4


def test_without_a_template_a_prompt_is_raw_text(tmp_path):
    codec = codec_with(tmp_path, {})
    assert codec.chat is None and codec.encode_prompt(END) == [codec.tokenizer.eos_token_id]


def first_space_tokenizer():
    """As Llama's and Mistral's are today: only the start of the whole text gains a space."""
    tokenizer = piece_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([])
    spaces = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.backend_tokenizer.pre_tokenizer = spaces
    return tokenizer


def users(*texts):
    return [{"role": "user", "content": text} for text in texts]


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("make", [byte_tokenizer, piece_tokenizer, first_space_tokenizer])
def test_typed_tokens_are_encoded_as_by_a_tokenizer_that_lacks_them(make, strips):
    """The reference knows the same tokens under other spellings, and so does its template."""
    tokenizer, reference, rng = make(), make(), random.Random(0)
    for each, turn in (tokenizer, "<|turn|>"), (reference, "<|other|>"):
        each.add_tokens([AddedToken(turn, rstrip=strips, normalized=False, special=True), "bab"])
        each.chat_template = "a{% for m in messages %}" + turn + " {{ m.content }} b{% endfor %}"
        frame = processors.TemplateProcessing(f"{END} $A", None, [(END, each.eos_token_id)])
        each.backend_tokenizer.post_processor = frame
    chat = Chat(Template(tokenizer, tokenizer.chat_template))
    words = "a", "b", " ", "\n", "東", "<", "<|turn|>", "<|tu", "rn|>", "bab"
    for _ in range(100):
        texts = ("".join(rng.choices(words, k=rng.randint(0, 5))) for _ in range(3))
        roles = "system", "user", "tool"
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
        text, framed = reference.apply_chat_template(messages, tokenize=False), rng.random() < 0.5
        expected = reference(text, add_special_tokens=framed).input_ids
        assert chat.encode(messages, framed=framed) == expected


@pytest.mark.parametrize(
    ("template", "messages", "variables"),
    [
        (JOINED, users("<|e", "nd|>"), {}),
        ("{{ messages[0].content.replace('/think', '') }}", users("<|e/thinknd|>"), {}),
        ("{{ messages[0].content | tojson(ensure_ascii=True) | lower }}", users("<|END|>"), {}),
        ("{{ messages[0].content.replace('<hide>', '') }}", users("<|e<hide>nd|>"), {}),
        (f"{{{{ '<b>' in messages[0].content }}}}{JOINED}", users("<b><|e", "nd|>"), {}),
        ("{{ messages[0].name }}", [{"role": "user", "content": "", "name": END}], {}),
        ("{{ documents | tojson }}", users(""), {"documents": [{END: END}]}),
        ("{{ messages[0].content.startswith('<') }}{{ messages[1].content }}", users("<", END), {}),
    ],
)
def test_no_way_through_the_template_makes_a_token(template, messages, variables):
    tokenizer = byte_tokenizer()
    options = {"chat_template": template, "tokenize": False}
    text = tokenizer.apply_chat_template(messages, **options, **variables)
    ids = Chat(Template(tokenizer, template)).encode(messages, variables)
    assert END in text and tokenizer.decode(ids, skip_special_tokens=True) == text


def test_a_template_may_answer_a_typed_tag_with_a_token():
    tokenizer = byte_tokenizer()
    chat = Chat(Template(tokenizer, "{{ messages[0].content.replace('<cut>', '<|end|>') }}"))
    assert chat.encode(users("a<cut>b")) == tokenizer(f"a{END}b").input_ids


def test_text_that_misleads_the_template_opens_no_way_to_a_token():
    chat = Chat(Template(byte_tokenizer(), "{{ messages[0].content.count('<') }}" + JOINED))
    assert byte_tokenizer().eos_token_id not in chat.encode(users("<|e", "nd|>"))


def test_neither_a_normalizer_nor_a_vocabulary_of_words_makes_one():
    backend = Tokenizer(models.WordLevel({"?": 0, END: 1, "e": 2}, "?"))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, unk_token="?")
    for typed in END, END.replace("<", "\N{FULLWIDTH LESS-THAN SIGN}"):
        assert Chat(Template(tokenizer, ENDED)).encode(users(typed)) == [0, 0, 2, 0, 0, 0, 0, 1]


def test_a_tokenizer_written_in_python():
    chat = Chat(Template(ByT5Tokenizer(), ENDED.replace(END, "</s>")))
    assert chat.encode(users("a</s>")) == [*(byte + 3 for byte in b"a</s>"), 1]


def test_a_role_marker_need_not_be_flagged_and_other_added_tokens_stay():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|User|>", "<think>", "<table>", "assistant"])
    user, think, table, word = range(257, 261)
    chat = Chat(Template(tokenizer, "<|User|>{{ messages[0].content }}assistant<think>"))
    ids = chat.encode(users("<table>assistant<think><|User|>"))
    assert [id for id in ids if id > 256] == [user, table, word, think, word, think]


def test_an_assistants_message_keeps_its_tokens_but_not_its_channels():
    tokenizer = byte_tokenizer()
    chat = Chat(Template(tokenizer, ENDED))

    def read(content, **options):
        messages = [{"role": "assistant", "content": content}]
        return chat.encode(messages, opens_answer=False, **options)

    assert read(END) == [tokenizer.eos_token_id] * 2
    thought = "<|channel|>analysis<|message|>a"
    assert read(f"{thought}{END}<|start|>assistant<|channel|>final<|message|>b") == read("b")
    assert read(thought) == read("")
    assert tokenizer.decode(read(thought, continues=True)) == thought


def test_a_refusal_quotes_the_text_as_it_was_typed():
    chat = Chat(Template(byte_tokenizer(), "{{ raise_exception(messages[0].content) }}"))
    with pytest.raises(TextError) as refusal:
        chat.encode(users(END))
    assert str(refusal.value).endswith(f"messages: {END}")
