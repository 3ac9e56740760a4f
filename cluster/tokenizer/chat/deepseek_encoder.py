"""Reads DeepSeek's wording from the prompt encoder that V3.2 and V4 ship. The Python file is parsed, never run."""

import ast
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from string import Formatter
from typing import NamedTuple

from crossfeed.cluster.tokenizer.chat.tool_parsers.xml_tool_parsers import DSML
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text

log = logging.getLogger(__name__)

_TOKENS = {"dsml_token": DSML, "thinking_start_token": "<think>", "thinking_end_token": "</think>"}
_EFFORTS = {"low", "high", "max"}


class Wording(NamedTuple):
    tools: tuple[str, str] | None = None  # the text before and after the tools' schemas
    response_format: tuple[str, str] | None = None  # and before and after the answer's schema
    efforts: Mapping[str, str] = {}  # what opens the prompt at an effort of low, high or max


class Encoder(NamedTuple):
    """What the known revisions of an encoder have in common."""

    file: str
    tools_constant: str
    tool_output: str  # markup that the built-in template writes
    has_efforts: bool

    def read(self, folder: Path) -> Wording:
        """The checkpoint's wording. Without a known revision of the file, it warns and returns none."""
        try:
            return self._recognise(_constants(read_text(folder / self.file)))
        except (SetupError, SyntaxError, ValueError, RecursionError) as error:
            problem = "is not a known revision" if (folder / self.file).exists() else "is missing"
            log.warning(
                "%s %s, so prompts lack DeepSeek's wording for tools, reasoning_effort and response_format (%s)",
                self.file,
                problem,
                error,
            )
            return Wording()

    def _recognise(self, constants: dict[str, object]) -> Wording:
        for name, markup in (_TOKENS | {"tool_output_template": self.tool_output}).items():
            if constants.get(name) != markup:
                raise ValueError(f"its {name} is not {markup!r}")
        return Wording(
            _split_template(constants, self.tools_constant, "tool_schemas"),
            _split_template(constants, "response_format_template", "schema"),
            _efforts(constants) if self.has_efforts else {},
        )


V32_ENCODER = Encoder(
    "encoding/encoding_dsv32.py", "TOOLS_SYSTEM_TEMPLATE", "\n<result>{content}</result>", False
)
V4_ENCODER = Encoder(
    "encoding/encoding_dsv4.py", "TOOLS_TEMPLATE", "<tool_result>{content}</tool_result>", True
)


def _constants(source: str) -> dict[str, object]:
    """The literals that a module assigns at its top level."""
    constants = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(TypeError, ValueError):
                    constants[name] = ast.literal_eval(value)
    return constants


def _efforts(constants: dict[str, object]) -> dict[str, str]:
    """From V4-Flash-0731 on, each effort has a text. Before it, only `max` has."""
    texts = constants.get("REASONING_EFFORT_PROMPTS")
    if texts is None:
        texts = {"low": "", "high": "", "max": constants.get("REASONING_EFFORT_MAX")}
    if not (isinstance(texts, dict) and texts.keys() == _EFFORTS and {*map(type, texts.values())} == {str}):
        raise ValueError("its efforts are not low, high and max")
    return texts


def _split_template(constants: dict[str, object], name: str, at: str) -> tuple[str, str]:
    """Fills in a format string's tokens, and splits it at one field. `str.format` would evaluate its fields."""
    if not isinstance(template := constants.get(name), str):
        raise ValueError(f"it has no {name}")
    parts = [""]
    for text, field, _, _ in Formatter().parse(template):
        if field not in (None, at, *_TOKENS):
            raise ValueError(f"its {name} has the field {field!r}")
        parts[-1] += text + _TOKENS.get(field or "", "")
        parts += [""] * (field == at)
    if len(parts) != 2:
        raise ValueError(f"its {name} does not have one {at}")
    return parts[0], parts[1]
