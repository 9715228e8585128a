"""Decodes text files, and formats sizes in bytes."""


def decode_text(content: bytes) -> str:
    """Decode a text file in any of the encodings that editors and spreadsheets usually save."""
    from bs4 import UnicodeDammit  # slow to import

    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return text.replace("\N{NO-BREAK SPACE}", " ")  # common in text copied from a web page


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
