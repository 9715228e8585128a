"""Decodes text files, and formats sizes in bytes."""


def decode_text(content: bytes) -> str:
    """Decode a text file in any of the encodings that editors and spreadsheets usually save."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = content.decode("utf-16", errors="replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # from text copied off a web page


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
