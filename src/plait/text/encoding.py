"""Text as people really save it."""

import codecs


def encoding_of(start: bytes) -> str:
    """UTF-16 after its byte order mark, as Windows tools write it; else UTF-8. Either codec drops the mark."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def trimmed_template(text: str) -> str:
    """Without the blank lines outside its first and last tag, which would enter every prompt."""
    text = text.lstrip() if text.lstrip().startswith("{") else text
    return text.rstrip() if text.rstrip().endswith(("%}", "#}")) else text
