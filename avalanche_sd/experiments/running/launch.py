"""The ``run`` command: checks all input, cheapest first, and only then trains."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.method_configs import Imported
from avalanche_sd.experiments.config.presets import presets
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.config.user_methods import resolve_config
from avalanche_sd.experiments.running import machine, torchrun
from avalanche_sd.experiments.running.folder import RunFolder, read_results
from avalanche_sd.experiments.running.summary import summarise
from avalanche_sd.utils.distributed import Peers

DEMONSTRATION = ("digits/naive", "digits/gpm", "digits/gpm-sd")
#: Without ``--data``, a finished run of these has no other data to be mistaken for.
_NOT_DOWNLOADED = ("folders", "miniimagenet")
#: The digests of the published MNIST and CIFAR-100. A run on a copy needs no download to compare.
_PUBLISHED = (
    "b583d73650a7007d928c633683a70f7efeea6f720d3292669df75adda7b5b7b2",
    "e664674b3031a894454d0b9b5832188af2ea17f6dcffe9d9629f87276f29d2e2",
)
#: The digest and the scenario of each benchmark that has been read, so that it is read only once.
Digests = dict[str, tuple[str, str]]


def launch(
    name: str | None,
    overrides: Sequence[str],
    data: Path | None,
    out: Path | None,
    device: str | None,
) -> None:
    """Run the config ``name``, or else the demonstration, and print the results."""
    if name is None and any(override.startswith("method") for override in overrides):
        raise InputError(
            "The demonstration compares fixed methods. To change one, name its preset: "
            "avalanche-sd run digits/gpm method.threshold=0.9"
        )
    runs = []
    digests: Digests = {}
    for each in DEMONSTRATION if name is None else [name]:
        config = resolve_config(documents.load(each, overrides))
        torchrun.check_batch_size(config)
        if out is None:
            path = _default_folder(each, config, data, digests)
        else:
            path = out if name else out / config.method.variant
        runs.append((config, RunFolder(path, config)))

    with torchrun.joined(machine.choose_device(device)) as target:
        results = [
            finished_results(config, folder, data, digests) or _train(config, folder, data, target)
            for config, folder in runs
        ]
        _print_summary(results, [folder for _, folder in runs])


def _print_summary(results: list[dict[str, Any]], folders: list[RunFolder]) -> None:
    print(f"\n{summarise(results)}\n")
    for folder in folders:
        print(f"Results: {folder.results_file}")
    charts = os.path.commonpath([folder.path for folder in folders]) or "."
    print(f"Charts:  tensorboard --logdir={shlex.quote(charts)}")


def _default_folder(name: str, config: Config, data: Path | None, digests: Digests) -> Path:
    """Return the folder of the longest run that this one continues, or else an unused one."""
    parent = Path("runs", name if name in presets() else Path(name).stem)
    lengths = {}
    for file in sorted(parent.glob(f"seed{config.seed}-*/run.yaml")):
        with suppress(InputError):  # it holds another run
            folder = RunFolder(file.parent, config)
            if isinstance(config.benchmark, Imported):
                folder.check_same_classifier(_identify(config, data, digests)[1])
            lengths[folder.path] = folder.stored_tasks
    if lengths:
        return max(lengths, key=lengths.__getitem__)
    # The name follows from the config, so that two starts of one command meet at one lock.
    hashes = (hashlib.sha256(f"{n}{config.model_dump_json()}".encode()) for n in count())
    paths = (parent / f"seed{config.seed}-{each.hexdigest()[:6]}" for each in hashes)
    return next(path for path in paths if not (path / "run.yaml").exists())


def finished_results(
    config: Config, folder: RunFolder, data: Path | None, digests: Digests
) -> dict[str, Any] | None:
    """Return the run's results if it has finished. Refuse it if it was trained on other data."""
    if not folder.results_file.exists():
        return None
    name, stored = config.benchmark.name, read_results(folder.results_file)["data"].get("sha256")
    is_published = stored in _PUBLISHED and not isinstance(config.benchmark, Imported)
    if name != "digits" and (data or not (is_published or name in _NOT_DOWNLOADED)):
        digest, scenario = _identify(config, data, digests)
        folder.check_same_data(stored, digest)
        folder.check_same_classifier(scenario)
    return folder.load_results()


def _identify(config: Config, data: Path | None, digests: Digests) -> tuple[str, str]:
    """Return the benchmark's digest and scenario."""
    from avalanche_sd.experiments.running.catalog import build_benchmark  # slow to import
    from avalanche_sd.experiments.running.classifying import scenario_in

    # A user's benchmark may depend on the seed.
    key = repr([config.benchmark, isinstance(config.benchmark, Imported) and config.seed])
    if key not in digests:
        benchmark = build_benchmark(config, data)
        digests[key] = benchmark.source["sha256"], scenario_in(config, benchmark)
    return digests[key]


def _train(
    config: Config, folder: RunFolder, data: Path | None, device: torch.device
) -> dict[str, Any]:
    folder.check_free()
    # Avalanche takes seconds to import.
    from avalanche_sd.experiments.running.run import Run
    from avalanche_sd.experiments.running.setup import Setup

    machine.keep_freed_memory()
    machine.repeat_convolutions_exactly()
    setup = Setup(config, data, device)
    setup.announce_data()
    with ExitStack() as stack:
        with Peers(device).fail_together():
            stack.enter_context(folder.claimed())
        return folder.load_results() or Run(setup, folder).finish()
