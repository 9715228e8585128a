"""Replaces an earlier report as a whole, and leaves other files in its folder alone."""

import re
from collections.abc import Mapping
from pathlib import Path

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.utils import atomic_files

#: Lists the files that the last report wrote, one on each line.
_LIST = ".report-files"
_NAMES = re.compile(
    r"table\.(md|csv|tex)|(\d+-)?(accuracy|matrix|stability|spaces|overlap)\.(png|pdf)"
)


def replace_report(out: Path, files: Mapping[str, bytes]) -> None:
    """Write the files, each given by its name, in place of those of the last report in ``out``."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_files(out)
        if taken := [name for name in files if name not in earlier and (out / name).exists()]:
            raise InputError(
                f"{out} holds {abridge(taken)}, which no report wrote. Move that elsewhere, or "
                "pass another --out to report."
            )
        # In this order, an interruption leaves no old figure beside a new table, and none unlisted.
        for name in sorted(earlier, key=lambda name: name == "table.csv"):
            (out / name).unlink()
        atomic_files.write(out / _LIST, "".join(f"{name}\n" for name in files).encode())
        for name, content in files.items():
            atomic_files.write(out / name, content)
    except OSError as error:
        raise InputError(
            f"Cannot write the report to {out}: {error.strerror}. Pass another --out to report."
        ) from error


def _earlier_files(out: Path) -> set[str]:
    present = {file.name for file in out.iterdir() if _NAMES.fullmatch(file.name)}
    if (out / _LIST).exists():
        return present & set((out / _LIST).read_text("utf-8", "replace").splitlines())
    # The first release kept no list. Its reports are known by their table and by what drew them.
    table = (out / "table.csv").read_bytes() if "table.csv" in present else b""
    return {
        name
        for name in present
        if table.startswith(b"Benchmark,Method,Seeds,")
        if "overlap" not in name  # it drew no such figure
        if name.startswith("table.") or b"Matplotlib" in (out / name).read_bytes()
    }
