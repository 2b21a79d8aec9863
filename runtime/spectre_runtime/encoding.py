"""How users' text files are encoded."""

import codecs


def text_encoding(start: bytes) -> str:
    """By a file's first bytes. Windows PowerShell saves UTF-16, and Notepad may add a BOM."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
