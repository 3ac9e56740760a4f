import json
import random
import time

import llguidance
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.conversation import ChatMessage, Conversation
from crossfeed.cluster.tokenizer.detokenizer import Detokenizer, StopStrings
from crossfeed.cluster.tokenizer.tokenizer import Tokenizer
from crossfeed.core.errors import RequestError, SetupError
from crossfeed.core.protocol.grammar import load_tokenizer
from crossfeed.core.tokenizer_files import read_eos_token_ids
from tests.support.families import END_ID, byte_tokenizer
from tests.support.scripted import GRANITE, SMOLLM, tokenizer_folder

TEXTS = [
    "Hello, world! Don't stop .\n\n\tdef f(x):  return  12345",
    "नमस्ते दुनिया, வணக்கம் உலகம், 你好世界 👩‍👩‍👧 🙂",
    "a real \ufffd, a NUL \0 and a soft\xadhyphen",
    "<|im_end|> and <|end_of_text|> as text",
]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好 <b>{{ 1 + 1 }}</b>"},
    {"role": "assistant", "content": " Hi.\n"},
    {"role": "user", "content": "More?"},
]
SEEDED = settings(derandomize=True, deadline=None, database=None)


def encode_chat(tokenizer, messages):
    conversation = Conversation([ChatMessage(**message) for message in messages])
    return tokenizer.encode_chat(conversation, time.time())[0]


def oracle(folder):
    # AutoTokenizer would swap SmolLM2's pre-tokenizer for GPT-2's, which splits "  1" differently.
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module", params=[SMOLLM, GRANITE])
def pair(request):
    folder = tokenizer_folder(request.param)
    return Tokenizer(folder), oracle(folder)


def streamed(tokenizer, prompt, output):
    detokenizer = Detokenizer(tokenizer, prompt)
    return "".join(map(detokenizer.push, output)) + detokenizer.flush()


def save(folder, tokenizer=None, **config):
    tokenizer = tokenizer or word_level()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def word_level():
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"<s>": 0, "a": 1, "b": 2, "?": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def test_tokens_that_only_the_config_lists_are_added_as_in_transformers(tmp_path):
    listed = {"4": {"content": "<think>", "special": False}, "5": {"content": "<end>", "special": True}}
    folder = save(tmp_path, added_tokens_decoder=listed, eos_token="<end>")
    tokenizer, text = Tokenizer(folder, 6), "a <think>b<end>"
    assert tokenizer.encode(text) == oracle(folder).encode(text) == [1, 4, 2, 5]
    assert streamed(tokenizer, [], [4, 5]).strip() == "<think>"
    assert read_eos_token_ids(folder, None, 6) == [5]


def sentence_piece(decoder):
    words = ["<s>", "▁a", "b", "▁", "▁▁", "▁你", "<0xE5>", "<0xA5>", "<0xBD>"]
    tokenizer = tokenizers.Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoder
    return tokenizer


def llama_decoder():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return decoders.Sequence(steps)


@pytest.mark.parametrize("text", TEXTS)
def test_text_is_encoded_and_decoded_as_transformers_does(pair, text):
    ours, theirs = pair
    tokens = ours.encode(text)
    assert tokens == theirs.encode(text)
    assert streamed(ours, [], tokens) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("messages", [CONVERSATION, CONVERSATION[1:], CONVERSATION[3:]])
def test_a_conversation_is_rendered_as_transformers_does(pair, messages):
    ours, theirs = pair
    assert (
        encode_chat(ours, messages)
        == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


def test_every_token_decodes_as_in_the_library(pair):
    ours, theirs = pair
    tokens = list(range(len(theirs) + 10))  # a model's vocabulary may be padded past the tokenizer's
    assert streamed(ours, [], tokens) == theirs.backend_tokenizer.decode(tokens)


@SEEDED
@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 50_000)))
def test_arbitrary_bytes_join_to_the_whole_decode(pair, tokens):
    ours, theirs = pair
    assert streamed(ours, [], tokens) == theirs.backend_tokenizer.decode(tokens)


def test_a_prompt_may_end_at_any_byte_of_a_character(pair):
    ours, theirs = pair
    text = TEXTS[1]
    single_bytes = {ours.piece(token): token for token in range(300)}
    data = text.encode()
    tokens = [single_bytes[bytes([byte])] for byte in data]
    assert theirs.decode(tokens) == text
    for cut in range(len(data)):
        complete = data[:cut].decode(errors="ignore")
        assert complete + streamed(ours, tokens[:cut], tokens[cut:]) == text


@pytest.mark.parametrize(
    ("library", "tokens"),
    [
        (word_level(), [0, 0, 1, 2, 0, 99, 1]),
        (sentence_piece(decoders.Metaspace()), [0, 1, 2, 3, 1, 0, 4, 5]),
        (sentence_piece(decoders.Metaspace()), [3, 1, 1]),
        (sentence_piece(llama_decoder()), [0, 4, 1, 2, 3, 5, 0, 1]),
    ],
)
def test_a_leading_space_depends_on_the_prompt(tmp_path, library, tokens):
    ours = Tokenizer(save(tmp_path, library))
    for cut in range(len(tokens)):
        assert library.decode(tokens[:cut]) + streamed(ours, tokens[:cut], tokens[cut:]) == library.decode(
            tokens
        )


def test_fallback_bytes_are_held_until_they_make_a_character(tmp_path):
    detokenizer = Detokenizer(Tokenizer(save(tmp_path, sentence_piece(llama_decoder()))), [1])
    assert [detokenizer.push(token) for token in (6, 7, 8, 1)] == ["", "", "好", " a"]


@SEEDED
@given(
    pieces=st.lists(st.text("ab", max_size=3)),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_stop_strings_leak_nothing_and_hold_no_more_than_needed(pieces, stops):
    matcher, seen, shown = StopStrings(stops), "", ""
    for piece in pieces:
        seen += piece
        shown += matcher.push(piece)
        assert bool(matcher.found) == any(stop in seen for stop in stops)
        if matcher.found:
            assert shown == seen[: min(seen.index(stop) for stop in stops if stop in seen)]
            return
        assert any(stop.startswith(seen[len(shown) :]) for stop in stops)
    assert shown + matcher.flush() == seen


def test_a_template_file_wins_and_no_second_bos_is_added(tmp_path):
    library = word_level()
    library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    library.enable_truncation(2)
    bos = {"__type": "AddedToken", "content": "<s>"}
    save(tmp_path, library, bos_token=bos, chat_template="b")
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}\n{% for m in messages %}\n {% generation %}{{ m.content }} {% endgeneration %}"
        "{% break %}{% endfor %}{{ 'a' if '<é'|tojson == '\"<é\"' }}"
    )
    ours, messages = Tokenizer(tmp_path), [{"role": "user", "content": "a b"}] * 2
    assert ours.encode("a b a") == oracle(tmp_path).encode("a b a") == [0, 1, 2, 1]
    assert (
        encode_chat(ours, messages)
        == oracle(tmp_path).apply_chat_template(messages)["input_ids"]
        == [0, 1, 2, 1]
    )


def test_files_saved_on_windows_give_the_same_prompt(tmp_path):
    template = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n{{ 'a\nb' }}\n"
    (save(tmp_path) / "chat_template.jinja").write_text(template)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Tokenizer(tmp_path).chat.render(Conversation([ChatMessage("user", "b")]), 0) == "b\na\nb"


@pytest.mark.parametrize(
    ("tokenizer_class", "add_bos_token", "post_processor", "expected"),
    [
        ("LlamaTokenizerFast", True, processors.ByteLevel(), [0, 1, 2]),  # as DeepSeek V3 has it
        ("LlamaTokenizerFast", False, processors.ByteLevel(), [1, 2]),
        (
            "GemmaTokenizer",
            True,
            processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)]),
            [0, 1, 2],
        ),
        ("PreTrainedTokenizerFast", True, processors.ByteLevel(), [1, 2]),
    ],
)
def test_add_bos_token_gives_text_one_bos(tmp_path, tokenizer_class, add_bos_token, post_processor, expected):
    library = word_level()
    library.post_processor = post_processor
    settings = {"tokenizer_class": tokenizer_class, "add_bos_token": add_bos_token}
    ours = Tokenizer(save(tmp_path, library, bos_token={"content": "<s>"}, chat_template="<s> b", **settings))
    assert ours.encode("a b") == expected
    assert encode_chat(ours, CONVERSATION) == [0, 2]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "no chat template"),
        (
            [{"name": "default", "template": "{{ raise_exception('roles must alternate') }}"}],
            "must alternate",
        ),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_a_template_that_fails_refuses_the_request(tmp_path, template, expected):
    with pytest.raises(RequestError, match=expected):
        encode_chat(Tokenizer(save(tmp_path, chat_template=template)), CONVERSATION)


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("tokenizer.json", None, "cannot read .*tokenizer.json"),
        ("tokenizer.json", b'{"version": "1.0", "mod', "tokenizer.json is not a valid tokenizer"),
        ("tokenizer.json", b'{"\xe4', "tokenizer.json, line 1: not UTF-8"),
        ("tokenizer_config.json", b"{", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", b"[]", "not a JSON object"),
        (
            "tokenizer_config.json",
            b'{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}',
            "no bos_token",
        ),
        ("chat_template.jinja", b"\n{% if %}", "chat_template.jinja: line 2"),
    ],
)
def test_a_bad_file_is_named(tmp_path, file, content, expected):
    save(tmp_path)
    (tmp_path / file).unlink(missing_ok=True)
    if content is not None:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(SetupError, match=expected):
        Tokenizer(tmp_path)


def test_a_text_far_beyond_the_context_is_refused_from_its_beginning_and_a_sparse_one_is_not():
    tokenizer = Tokenizer(tokenizer_folder(SMOLLM))
    with pytest.raises(RequestError, match="is 100 tokens, but the prompt has more tokens"):
        tokenizer.encode("word " * 20_000 + "\ud800", context=100)  # its end could not be tokenized
    sparse = " international" * 4999
    assert len(tokenizer.encode(sparse, context=5000)) == 4999


def mixed_text(seed):
    words = [*" ".join(TEXTS).split(" "), "<s>", "1234567", "。", "\r\n", " " * 300, "e\u0301", "a" * 300]
    rng = random.Random(seed)
    return "".join(rng.choice(words) + rng.choice(["", " ", "  ", ",", ".\n"]) for _ in range(200))


def test_a_long_text_is_tokenized_in_chunks_to_the_same_tokens(pair, monkeypatch):
    ours, theirs = pair
    monkeypatch.setattr("crossfeed.cluster.tokenizer.tokenizer._CHUNK_CHARACTERS", 20)
    for text in map(mixed_text, range(3)):
        assert ours.encode(text) == theirs.encode(text)


def test_chunks_add_no_space_or_bos_and_cut_no_token_that_spans_words(tmp_path, monkeypatch):
    library = tokenizers.Tokenizer(models.BPE())
    library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    library.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=130, special_tokens=["<s>"]))
    library.add_tokens(["world! Don't stop"])
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    ours = Tokenizer(save(tmp_path, library))
    monkeypatch.setattr("crossfeed.cluster.tokenizer.tokenizer._CHUNK_CHARACTERS", 20)
    text = " ".join(TEXTS * 20)
    assert ours.encode(text) == library.encode(text).ids


@pytest.mark.parametrize("letter", [" ", "🙂"])
def test_only_text_without_a_words_end_is_limited_in_bytes(pair, monkeypatch, letter):
    ours, theirs = pair
    monkeypatch.setattr("crossfeed.cluster.tokenizer.tokenizer._CHUNK_CHARACTERS", 20)
    monkeypatch.setattr(limits, "UNBROKEN_TEXT_BYTES", 2000)
    run = letter * (500 // len(letter.encode()))
    assert ours.encode(f"{run}a " * 5) == theirs.encode(f"{run}a " * 5)
    with pytest.raises(RequestError, match="without a word's end"):
        ours.encode(run * 5)
    with pytest.raises(RequestError, match="without a word's end"):
        encode_chat(ours, [{"role": "user", "content": f"a{run * 5}a"}])


@pytest.mark.parametrize("special", [True, False])
def test_an_added_token_beyond_the_models_vocabulary_is_ordinary_text(tmp_path, special):
    save(tmp_path, byte_tokenizer(["[PAD]"], special))
    spelt = byte_tokenizer().encode("[PAD]").ids
    assert Tokenizer(tmp_path, vocab_size=END_ID + 1).encode("[PAD]") == spelt
    guide = load_tokenizer(tmp_path, END_ID + 1, [END_ID])
    assert guide.vocab_size == END_ID + 1
    assert llguidance.LLMatcher(guide, 'start: "[PAD]"').consume_tokens([*spelt, END_ID])
