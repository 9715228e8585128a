"""Replaces an earlier report as a whole, and leaves other files in its folder alone."""

from collections.abc import Mapping
from pathlib import Path

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.utils import atomic_files

#: Lists the files that the last report wrote, one on each line.
_LIST = ".report-files"


def replace_report(out: Path, files: Mapping[str, bytes]) -> None:
    """Write the files, each given by its name, in place of those of the last report in ``out``."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        listed = (out / _LIST).read_text("utf-8", "replace") if (out / _LIST).exists() else ""
        earlier = set(listed.splitlines()) & {file.name for file in out.iterdir()}
        if taken := [name for name in files if name not in earlier and (out / name).exists()]:
            raise InputError(
                f"{out} holds {abridge(taken)}, which no report has listed as its own. Move "
                "that elsewhere, or pass another --out to report."
            )
        # In this order, an interruption leaves no old figure beside a new table, and none unlisted.
        for name in earlier:
            (out / name).unlink()
        atomic_files.write(out / _LIST, "".join(f"{name}\n" for name in files).encode())
        for name, content in files.items():
            atomic_files.write(out / name, content)
    except OSError as error:
        raise InputError(
            f"Cannot write the report to {out}: {error.strerror}. Pass another --out to report."
        ) from error
