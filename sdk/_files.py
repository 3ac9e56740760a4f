"""Reads a user's file as text. The server reads its files through here too."""

import json
import os
from pathlib import Path
from typing import Literal

from crossfeed._errors import InvalidRequestError

DecodeErrors = Literal["strict", "replace", "surrogateescape"]


def read_text(path: str | os.PathLike[str], errors: DecodeErrors = "strict") -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    `replace` is for formats whose values are ASCII, where other bytes can only be in a title or a comment.
    `surrogateescape` is for formats in which one bad line leaves the others usable.
    """
    try:
        content = Path(path).read_bytes()
        return content.decode(json.detect_encoding(content), errors)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequestError(f"{path}, line {line}: not UTF-8 or UTF-16 text, or cut off") from None
