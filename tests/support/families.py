# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
"""Stand-ins for each family's tokenizer and chat template, and how its models write the same two tool calls.

A tokenizer has one token for each byte, so that an output can be cut anywhere, and the family's added tokens.
A template has the family's markup, and drops what the published one drops.
"""

import json
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from crossfeed.cluster.router.policy.replica_registry import ServedModel

END = "<|end|>"
END_ID = 256

CITY = 'पुणे, சென்னை, 北京 🙂 "a\\b" <x>\n'
CALLS = [
    ("forecast", {"city": CITY, "zip": "411", "days": 3, "unit": "C", "stops": [{"at": "1", "wet": True}]}),
    ("clock", {}),
]
FORECAST = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "F"]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": {"type": "string"}, "wet": {"type": "boolean"}},
            "required": ["wet"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    {"name": "forecast", "description": "The weather", "parameters": json.dumps(FORECAST)},
    {"name": "clock"},
]

_JSON = json.dumps(CALLS[0][1], ensure_ascii=False)
_STOPS = '[{"at": "1", "wet": true}]'
_TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}[assistant]"
_SHOWS_TOOLS = "{{ tools | tojson if tools }}"
_DEEPSEEK_TAGS = tuple(
    f"<｜tool▁{n}｜>" for n in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_KIMI_TAGS = tuple(
    f"<|tool_{n}|>"
    for n in ("calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end")
)
_THINK = ("<think>", "</think>")


def _template(call, before="", after=""):
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return before + _TURNS.replace("CALLS", calls if call else "") + after


def _dsml(block):
    def parameter(name, text, value):
        return f'<｜DSML｜parameter name="{name}" string="{text}">{value}</｜DSML｜parameter>\n'

    return (
        f'<｜DSML｜{block}>\n<｜DSML｜invoke name="forecast">\n'
        + parameter("city", "true", CITY)
        + parameter("zip", "true", "411")
        + parameter("days", "false", "3")
        + parameter("unit", "true", "C")
        + parameter("stops", "false", _STOPS)
        + f'</｜DSML｜invoke>\n<｜DSML｜invoke name="clock">\n\n</｜DSML｜invoke>\n</｜DSML｜{block}>'
    )


def _flat(frame):
    values = {"city": CITY, "zip": "411", "days": "3", "unit": "C", "stops": _STOPS}
    return "".join(frame.format(*pair) for pair in values.items())


class Family(NamedTuple):
    calls: str  # CALLS, as its models write them
    tokens: tuple[str, ...]
    template: str = ""
    model_type: str = ""
    thought: str = ""  # how an output begins if reasoning is asked for; {} is the reasoning


FAMILIES = {
    "granite": Family(
        f'<|tool_call|>[{{"name": "forecast", "arguments": {_JSON}}}, {{"name": "clock", "arguments": {{}}}}]',
        ("<|tool_call|>",),
        _template("", "<|start_of_role|>{% if tools %}Call with <|tool_call|>{% endif %}" + _SHOWS_TOOLS),
    ),
    "hermes": Family(
        f'<tool_call>\n{{"name": "forecast", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
        ("<tool_call>", "</tool_call>"),
        _template("<tool_call>{{ f.name }} {{ f.arguments | tojson }}</tool_call>", _SHOWS_TOOLS),
    ),
    "deepseek_r1": Family(
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>forecast\n```json\n{_JSON}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>clock\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        _DEEPSEEK_TAGS + _THINK,
        _template(
            "{% if m.content is none %}<｜tool▁calls▁begin｜>{{ f.name }}```json{% endif %}",
            after="{# </think> #}{{ '<think>\n' }}",
        ),
        thought="{}\n</think>\n\n",
    ),
    "deepseek_v31": Family(
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>forecast<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        _DEEPSEEK_TAGS + _THINK,
        _template(
            "{{ '<｜tool▁calls▁begin｜>' + f.name + f.arguments + '<｜tool▁calls▁end｜>' }}",
            after="{{ '<think>' if thinking else '</think>' }}",
        ),
        thought="{}</think>",
    ),
    "deepseek_v32": Family(
        _dsml("function_calls"), ("｜DSML｜", *_THINK), "", "deepseek_v32", "{}</think>\n\n"
    ),
    "deepseek_v4": Family(_dsml("tool_calls"), ("｜DSML｜", *_THINK), "", "deepseek_v4", "{}</think>\n\n"),
    "sarvam": Family(
        "<tool_call>forecast\n"
        + _flat("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>\n<tool_call>clock\n</tool_call>",
        ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *_THINK),
        _template(
            "<think></think><tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}{% endfor %}",
            _SHOWS_TOOLS + "{{ '<|nothink|>' if enable_thinking is false }}",
        ),
        thought="<think>{}</think>\n",
    ),
    "glm_47": Family(
        f"<tool_call>forecast{_flat('<arg_key>{}</arg_key><arg_value>{}</arg_value>')}</tool_call>"
        "<tool_call>clock</tool_call>",
        ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *_THINK),
        _template(
            "<tool_call>{{ f.name }}{% for k in f.arguments %}<arg_key>{{ k }}</arg_key><arg_value>{% endfor %}",
            _SHOWS_TOOLS,
            "{{ '</think>' if enable_thinking is false else '<think>' }}",
        ),
        thought="{}</think>",
    ),
    "qwen3_coder": Family(
        "<tool_call>\n<function=forecast>\n"
        + _flat("<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        ("<tool_call>", "</tool_call>"),
        _template("<tool_call><function={{ f.name }}>{{ f.arguments }}</tool_call>", _SHOWS_TOOLS),
    ),
    "kimi_k2": Family(
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.forecast:0<|tool_call_argument_begin|>{_JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.clock:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
        _KIMI_TAGS + _THINK,
        _template("<think></think><|tool_calls_section_begin|>{{ c.id }}{{ f.arguments }}", _SHOWS_TOOLS),
        thought="<think>{}</think>",
    ),
    "llama": Family(
        f'<|python_tag|>{{"name": "forecast", "parameters": {_JSON}}}; {{"name": "clock", "parameters": {{}}}}',
        ("<|python_tag|>",),
        _template(
            "{{ raise_exception('one call at once') if loop.index > 1 }}"
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments }}}',
            "<|start_header_id|>" + _SHOWS_TOOLS,
        ),
    ),
    "minimax_m2": Family(
        '<minimax:tool_call>\n<invoke name="forecast">\n'
        + _flat('<parameter name="{}">{}</parameter>\n')
        + '</invoke>\n<invoke name="clock">\n</invoke>\n</minimax:tool_call>',
        ("<minimax:tool_call>", "</minimax:tool_call>", *_THINK),
        _template("</think><minimax:tool_call>{{ f.name }}", _SHOWS_TOOLS, "{{ '<think>\n' }}"),
        thought="{}\n</think>\n\n\n",
    ),
    "minimax_m3": Family(
        (
            f'§<tool_call>\n§<invoke name="forecast">§<city>{CITY}§</city>§<zip>411§</zip>§<days>3§</days>'
            "§<unit>C§</unit>§<stops>§<item>§<at>1§</at>§<wet>true§</wet>§</item>§</stops>§</invoke>\n"
            '§<invoke name="clock">§</invoke>\n§</tool_call>'
        ).replace("§", "]<]minimax[>["),
        ("]<]minimax[>[", "<tool_call>", "</tool_call>", "<mm:think>", "</mm:think>"),
        _template(
            "]<]minimax[>[{{ f.name }}",
            _SHOWS_TOOLS,
            "{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '') }}",
        ),
        thought="{}</mm:think>",
    ),
}


def byte_tokenizer(added=(), special=False):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.add_tokens([tokenizers.AddedToken(text, special=special, normalized=False) for text in added])
    return tokenizer


def write_family(folder, name, tags="added"):
    """Gives the served model, and its tokenizer. Tags are `added` tokens, `special` ones, or `spelt` out in bytes."""
    family = FAMILIES[name]
    tokenizer = byte_tokenizer(() if tags == "spelt" else family.tokens, special=tags == "special")
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": family.model_type}))
    if family.template:
        (folder / "chat_template.jinja").write_text(family.template)
    return ServedModel((name,), folder, 288, frozenset({END_ID}), 8192, id=f"{name}-{tags}"), tokenizer
