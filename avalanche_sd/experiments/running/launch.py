"""The ``run`` command: checks all input, cheapest first, and only then trains."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config import documents
from avalanche_sd.experiments.config.method_configs import Imported
from avalanche_sd.experiments.config.presets import presets
from avalanche_sd.experiments.config.schema import Config
from avalanche_sd.experiments.config.user_methods import resolve_config
from avalanche_sd.experiments.reports.summary import summarise
from avalanche_sd.experiments.running import machine, torchrun
from avalanche_sd.experiments.running.folder import RunFolder, predates_classifier
from avalanche_sd.maths.bases import MIN_COSINE
from avalanche_sd.utils.distributed import Peers

DEMONSTRATION = ("digits/naive", "digits/gpm", "digits/gpm-sd")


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
    for each in DEMONSTRATION if name is None else [name]:
        config = resolve_config(documents.load(each, overrides))
        torchrun.check_batch_size(config)
        if out is None:
            path = _default_folder(each, config)
        else:
            path = out if name else out / config.method.variant
        runs.append((config, RunFolder(path, config)))

    with torchrun.joined(machine.choose_device(device)) as target:
        results = [
            finished_results(config, folder, data, {}) or _train(config, folder, data, target)
            for config, folder in runs
        ]
        _print_summary(results, [folder for _, folder in runs])


def _print_summary(results: list[dict[str, Any]], folders: list[RunFolder]) -> None:
    print(f"\n{summarise(results)}\n")
    for folder in folders:
        print(f"Results: {folder.results_file}")
    charts = os.path.commonpath([folder.path for folder in folders]) or "."
    print(f"Charts:  tensorboard --logdir={shlex.quote(charts)}")


def _default_folder(name: str, config: Config) -> Path:
    """Return a folder named by a hash of the settings, so that the same command resumes."""
    parent = Path("runs", name if name in presets() else Path(name).stem)
    config = _with_hashed_tolerance(config)

    def named(without: dict[str, Any]) -> Path:
        settings = config.model_dump_json(exclude={"seed": True, **without}, exclude_defaults=True)
        return parent / f"seed{config.seed}-{hashlib.sha256(settings.encode()).hexdigest()[:6]}"

    # Format 1 stored no digest of the user's code, so its folders are named without one.
    no_code: dict[str, Any] = {key: {"code"} for key in ("benchmark", "model", "method")}
    no_code |= {"plugins": {"__all__": {"code"}}}
    if config.classifier is None and predates_classifier(
        earlier := named(no_code | {"classifier": True})
    ):
        return earlier
    format_1 = named(no_code)
    return format_1 if format_1.exists() else named({})


def _with_hashed_tolerance(config: Config) -> Config:
    """Return the config with SD's ``min_cosine`` as a folder's name has it.

    The hash leaves out defaults, and for this key that must stay version 1's default of 0.999.
    Today's default is hashed as 0, which no config can hold.
    """
    decoupling = getattr(config.method, "decoupling", None)
    if decoupling is None:
        return config
    hashed = {MIN_COSINE: None, None: 0.0}.get(decoupling.min_cosine, decoupling.min_cosine)
    decoupling = decoupling.model_copy(update={"min_cosine": hashed})
    method = config.method.model_copy(update={"decoupling": decoupling})
    return config.model_copy(update={"method": method})


def finished_results(
    config: Config, folder: RunFolder, data: Path | None, digests: dict[str, tuple[str, str]]
) -> dict[str, Any] | None:
    """Return the results of a finished run, unless ``data`` is not what it was trained on.

    ``digests`` keeps the digest and scenario of each benchmark that was read, for further calls.
    """
    results = folder.load_results()
    is_own = isinstance(config.benchmark, Imported)  # it may find its files without --data
    if results is not None and (data or is_own) and config.benchmark.name != "digits":
        from avalanche_sd.experiments.running.catalog import build_benchmark  # slow to import
        from avalanche_sd.experiments.running.classifying import scenario_in

        # A user's benchmark may depend on the seed.
        key = repr([config.benchmark, is_own and config.seed])
        if key not in digests:
            benchmark = build_benchmark(config, data)
            digests[key] = benchmark.source["sha256"], scenario_in(config, benchmark)
        digest, scenario = digests[key]
        folder.check_same_data(results["data"].get("sha256"), digest)
        folder.check_same_classifier(scenario)
    return results


def _train(
    config: Config, folder: RunFolder, data: Path | None, device: torch.device
) -> dict[str, Any]:
    folder.check_free()
    # Avalanche takes seconds to import.
    from avalanche_sd.experiments.running.run import Run
    from avalanche_sd.experiments.running.setup import Setup

    machine.keep_freed_memory()
    setup = Setup(config, data, device)
    setup.announce_data()
    with ExitStack() as stack:
        with Peers(device).fail_together():
            stack.enter_context(folder.claimed())
        return folder.load_results() or Run(setup, folder).finish()
