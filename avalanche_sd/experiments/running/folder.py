"""A run's folder: its config, its checkpoints and its results."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from avalanche_sd.errors import InputError, abridge
from avalanche_sd.experiments.config import documents, yaml_text
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.running import locks, torchrun
from avalanche_sd.utils import atomic_files

CHECKPOINT_FORMAT = 1
EPOCH_FORMAT = 1
RESULTS_FORMAT = 1
#: ``compare`` writes the benchmark's name to this file, in the folder of each method's runs.
METHOD_MARK = ".method"
_START_AGAIN = "Move it elsewhere and run the command again, or choose another --out."


class RunFolder:
    """Reads and writes the files of one run.

    Constructing it writes nothing, but refuses a folder that another config has used. Only
    ``benchmark.first_tasks`` may be higher than it was, and the run then goes on.
    """

    def __init__(self, path: Path, config: Config) -> None:
        self.path, self._config = path, config.model_dump(mode="json")
        self.config_file = path / "run.yaml"
        self.results_file = path / "results.json"
        self.log_file = path / "log.txt"
        self._checkpoint_file = path / "checkpoint.pt"
        self._previous_file = path / "checkpoint.previous.pt"
        self._epoch_file = path / "epoch.pt"
        check_is_folder(path)
        self._check_owner()

    def check_free(self) -> None:
        if not torchrun.rank():
            locks.check_free(self.path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder. Inside the block, no other process writes here."""
        with nullcontext() if torchrun.rank() else locks.locked(self.path):
            self._check_owner()  # another process may have used the folder in the meantime
            yield

    def write_config(self) -> None:
        """Start or lengthen the run. A shorter one's results stay until this one has its own."""
        if not torchrun.rank() and self.stored_tasks < _tasks(self._config):
            self.path.mkdir(parents=True, exist_ok=True)
            atomic_files.write(self.config_file, yaml_text.dump(self._config).encode())

    @property
    def stored_tasks(self) -> float:
        """The stored ``benchmark.first_tasks``: infinity if it is not set, and 0 without a run."""
        return _tasks(self._stored_config()) if self.config_file.exists() else 0

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        if not torchrun.rank():
            atomic_files.save(self._checkpoint_file, state, CHECKPOINT_FORMAT, self._previous_file)
            self._epoch_file.unlink(missing_ok=True)

    def save_epoch(self, state: dict[str, Any]) -> None:
        if not torchrun.rank():
            atomic_files.save(self._epoch_file, state, EPOCH_FORMAT)

    def load_checkpoint(self, or_previous: bool = True) -> dict[str, Any] | None:
        files = [self._checkpoint_file, *([self._previous_file] if or_previous else [])]
        files = [file for file in files if file.exists()]
        try:
            return atomic_files.load(files[0], CHECKPOINT_FORMAT, _START_AGAIN) if files else None
        except atomic_files.DamagedError:
            if len(files) == 1:
                raise
        remedy = f"So is {files[0].name}. Move both elsewhere, or choose another --out."
        state = atomic_files.load(files[1], CHECKPOINT_FORMAT, remedy)
        warnings.warn(f"{files[0]} is damaged. Going back to the one before.", stacklevel=2)
        files[0].unlink()  # or the next save would put it in place of the good one
        return state

    def load_epoch(self) -> dict[str, Any] | None:
        if not self._epoch_file.exists():
            return None
        try:
            return atomic_files.load(self._epoch_file, EPOCH_FORMAT, _START_AGAIN)
        except atomic_files.DamagedError:
            message = f"{self._epoch_file} is damaged. Going back to the start of its task."
            warnings.warn(message, stacklevel=2)
            return None

    def save_results(self, results: dict[str, Any]) -> dict[str, Any]:
        results = {"format": RESULTS_FORMAT, **results, "config": self._config}
        if not torchrun.rank():
            text = json.dumps(results, indent=2, allow_nan=False)
            atomic_files.write(self.results_file, f"{text}\n".encode())
            self._previous_file.unlink(missing_ok=True)
        return results

    def load_results(self) -> dict[str, Any] | None:
        """Return the results, unless there are none or they are those of fewer tasks."""
        results = read_results(self.results_file) if self.results_file.exists() else None
        return results if results and _tasks(results["config"]) >= _tasks(self._config) else None

    def check_same_data(self, stored: str | None, present: str) -> None:
        """Raise ``InputError`` unless the run's stored digest is that of the present data."""
        if stored != present:
            raise InputError(
                f"The run in {self.path} began on other data. "
                "Pass the same --data, or choose another --out."
            )

    def check_same_classifier(self, scenario: str) -> None:
        """Refuse another ``classifier`` section, if the scenario is one in which it is used."""
        if scenario == "class-incremental" and self.config_file.exists():
            self._check_same(self._stored_config())

    def _check_owner(self) -> None:
        if self.config_file.exists():
            # The classifier matters only in one scenario, which a user's benchmark does not state.
            self._check_same(self._stored_config() | {"classifier": self._config["classifier"]})
            self.check_same_classifier(self._config["benchmark"].get("scenario", "unknown"))
            return
        written = (self._checkpoint_file, self._previous_file, self._epoch_file, self.results_file)
        if taken := [file.name for file in written if file.exists()]:
            raise InputError(
                f"{self.path} holds {abridge(taken)}, but no run.yaml to say whose. A run "
                "would replace that, so choose another --out."
            )

    def _stored_config(self) -> dict[str, Any]:
        # Validating fills in the defaults of keys that were added since this run was saved.
        return Config(**documents.read(self.config_file)).model_dump(mode="json")

    def _check_same(self, stored: dict[str, Any]) -> None:
        earlier, now = _by_key(stored), _by_key(self._config)
        if _tasks(stored) < _tasks(self._config):
            earlier["benchmark.first_tasks"] = now["benchmark.first_tasks"]
        # A run from before digests were stored cannot be told from one of the present code.
        differing = [
            key
            for key in earlier | now
            if earlier.get(key) != now.get(key) and (earlier.get(key) or not key.endswith(".code"))
        ]
        if differing and all(key.endswith(".code") for key in differing):
            names = [now[key.removesuffix("code") + "name"] for key in differing]
            raise InputError(
                f"{self.path} holds a run of {abridge(names)} from before you edited its code. "
                "Choose another --out, or undo the edit to resume it."
            )
        changes = [
            f"{key} ({json.dumps(earlier.get(key))} there, {json.dumps(now.get(key))} here)"
            for key in differing
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run with another config: {abridge(changes)}. Choose "
                f"another --out, or resume that run by passing {self.config_file} as the config."
            )


def _tasks(config: dict[str, Any]) -> float:
    return config["benchmark"].get("first_tasks") or math.inf


def _by_key(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config by dotted key, in which plugins and extensions are numbered."""
    numbered = {"plugins": dict(enumerate(config["plugins"])) or None}
    extensions = dict(enumerate(config["method"].get("extensions", ()))) or None
    method = config["method"] | {"extensions": extensions}
    return documents.flatten(config | numbered | {"method": method})


def check_is_folder(path: Path) -> None:
    nearest = next(above for above in (path, *path.absolute().parents) if above.exists())
    if not nearest.is_dir():
        raise InputError(f"--out: {nearest} is a file. Choose a folder.")


def read_results(file: Path) -> dict[str, Any]:
    with atomic_files.reading(
        file, "Move it elsewhere, and if it is a run's, run that command again."
    ):
        return atomic_files.check_format(file, json.loads(file.read_bytes()), RESULTS_FORMAT)
