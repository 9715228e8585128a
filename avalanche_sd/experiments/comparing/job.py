"""One run of a comparison."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running.folder import RunFolder


@dataclass(frozen=True, eq=False)
class Job:
    """A run's name, config, output folder and data folder."""

    name: str
    config: Config
    folder: RunFolder
    data: Path | None

    @property
    def method(self) -> str:
        """The folder of its entry of ``--methods``."""
        return self.name.partition("/")[0]

    @property
    def point(self) -> str:
        """The folder of its point of the grid, which holds all seeds."""
        return self.name.rpartition("/")[0]

    def arguments(self, device: str) -> list[str]:
        """Return the arguments of ``worker.train``, as strings for a command line."""
        data = str(self.data.absolute()) if self.data else ""
        return [str(self.folder.path.absolute()), data, device]

    def outcome(self, has_grid: bool = False) -> str:
        """Summarise the ended run in one line: its scores, or the last line of its log."""
        if (results := self.folder.load_results()) is not None:
            if not has_grid:
                return f"ACC {results['acc']:.1f}, BWT {results['bwt']:z.1f}"
            score = results.get("validation_acc")
            return "finished" if score is None else f"validation ACC {score:.1f}"
        log = self.folder.log_file
        lines = log.read_text("utf-8", "replace").strip().splitlines() if log.exists() else []
        last = lines[-1].removeprefix("avalanche-sd: error: ") if lines else "none"
        return f"failed. Last message: {last}"


def folder_name(text: str, distinguished_by: str = "") -> str:
    """Return a name that is safe on any file system, and differs whenever the arguments do."""
    safe = re.sub(r"[^a-z0-9_.=+-]+", "_", text.lower()).strip(".")[:80]
    if safe == text and text not in ("report", "slurm") and not distinguished_by:
        return text
    digest = hashlib.sha256((text + distinguished_by).encode(errors="replace")).hexdigest()
    return f"{safe}-{digest[:6]}"
