"""Text as people really save it."""

import codecs
from pathlib import Path

from plait.protocol.errors import ConfigError


def encoding_of(start: bytes) -> str:
    """UTF-16 after its byte order mark, as Windows tools write it; else UTF-8. Either codec drops the mark."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path) -> str:
    """With its line ends as Unix writes them."""
    try:
        data = path.read_bytes()
        return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{path} is not readable as UTF-8 ({error}); save it so, or download it again.") from None


def trimmed_template(text: str) -> str:
    """Without the blank lines outside its first and last tag, which would enter every prompt."""
    text = text.lstrip() if text.lstrip().startswith("{") else text
    return text.rstrip() if text.rstrip().endswith(("%}", "#}")) else text
