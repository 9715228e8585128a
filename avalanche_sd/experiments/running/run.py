"""Trains one config, with a checkpoint after each task and timed ones within it."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from torch import Tensor

from avalanche_sd.checkpoints import grow_heads
from avalanche_sd.errors import InputError
from avalanche_sd.experiments.config.method_configs import BASELINES, Imported
from avalanche_sd.experiments.config.schema import ImportedBenchmark
from avalanche_sd.experiments.running import classifying, machine, online, transfer
from avalanche_sd.experiments.running.charts import Charts
from avalanche_sd.experiments.running.epochs import EpochCheckpoints, EpochState
from avalanche_sd.experiments.running.folder import RunFolder
from avalanche_sd.experiments.running.progress import Progress
from avalanche_sd.experiments.running.seeding import Seeding
from avalanche_sd.experiments.running.setup import Setup
from avalanche_sd.plugins.projection import plugin_of
from avalanche_sd.utils.distributed import Peers
from avalanche_sd.utils.nested import bytes_in


class Run:
    """Trains one config in one folder, and resumes from the checkpoints there."""

    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        self._setup, self._folder = setup, folder
        self._config, self._strategy = setup.config, setup.strategy
        self._peers, self._seeding = Peers(setup.strategy.model), Seeding(setup.config.seed)
        self._charts = Charts(folder.path, setup.config, setup.evaluator)
        self._record: dict[str, list[Any]] = {"dimensions": [], "epochs": [], "seconds": []}
        self._task_started = 0.0
        self._pieces = online.pieces_of(setup.benchmark)

    def finish(self) -> dict[str, Any]:
        """Train the tasks that remain, and write the results. The folder must be claimed."""
        setup, strategy = self._setup, self._strategy
        self._seeding.start_task(0)
        untrained = transfer.measure_untrained(setup)  # before a checkpoint replaces the weights
        epoch = self._resume()
        with self._peers.fail_together():
            self._folder.write_config()
        done = strategy.clock.train_exp_counter
        transfer.start_record(untrained, self._record, done)
        epochs = epoch["clock"]["train_exp_epochs"] if epoch else 0
        if done or epochs:
            place = f"epoch {epochs} of task {done + 1}" if epochs else f"task {done}"
            print(f"Resuming after {place} of {setup.tasks}.", file=sys.stderr)
        title, lengths = self._config.method.variant, self._record["epochs"]
        counts = [len(each) for each in self._pieces] if self._pieces else None
        limit, stops = strategy.train_epochs, self._config.train.schedule == "plateau"
        progress = Progress(title, setup.tasks, limit, lengths, epochs, counts, stops)
        save = self._save_epoch if self._can_resume_within_a_task() else None
        checkpoints = EpochCheckpoints(save, epoch, self._resume_epoch)
        strategy.plugins[:0] = [checkpoints, self._seeding, progress]

        with closing(self._charts), closing(progress):
            self._charts.open()
            for task in range(done, setup.tasks):
                self._learn(task)
                self._charts.flush()
                self._folder.save_checkpoint(self._checkpoint())
                summary = f"ACC {setup.accuracy.acc:.1f}, BWT {setup.accuracy.bwt:z.1f}"
                progress.end_task(self._record["epochs"][-1], summary)
            results = self._results()
            self._charts.add_validation(results["validation_acc"], setup.tasks)
        return self._folder.save_results(results)

    def _learn(self, task: int) -> None:
        strategy, benchmark = self._strategy, self._setup.benchmark
        self._seeding.start_task(task)  # a model or a transform may draw numbers in evaluation too
        transfer.measure_before(task, self._setup, self._record)
        self._task_started = time.perf_counter()
        self._seeding.start_task(task)
        strategy.train_epochs = self._config.epochs_of(task)
        if self._pieces:
            # Avalanche takes each piece for a boundary if the stream hides the real ones.
            pieces = self._pieces[task]
            if task + 1 < self._setup.tasks:
                pieces[-1].is_followed = True  # or the end of this call would give a boundary away
            strategy.train(pieces, reset_optimizer_state=pieces[0].access_task_boundaries)
        else:
            strategy.train(benchmark.train_stream[task], reset_optimizer_state=True)
        if self._setup.classifier and self._config.method.name in BASELINES:
            started = time.perf_counter()
            classifying.choose_prediction(strategy, self._setup.classifier, benchmark, task + 1)
            self._task_started += time.perf_counter() - started  # this is no part of the method
        # Avalanche's own benchmarks are sorted by class, which ruins batch statistics.
        shuffle = isinstance(self._config.benchmark, ImportedBenchmark)
        strategy.eval(benchmark.test_stream[: task + 1], shuffle=shuffle)
        self._record["dimensions"].append(self._setup.dimensions.result())
        # A checkpoint of the first release has no overlaps for the tasks that it has finished.
        self._record.setdefault("overlaps", [{}] * task).append(self._setup.overlaps.result())
        self._record["epochs"].append(strategy.clock.train_exp_epochs)
        self._record["seconds"].append(round(time.perf_counter() - self._task_started, 2))

    def _results(self) -> dict[str, Any]:
        setup, method = self._setup, self._config.method
        return {
            "method": method.variant,
            "scenario": setup.scenario,
            "classifier": setup.classifier and setup.classifier.settings.model_dump(),
            "predicts_by": setup.classifier and setup.classifier.predicts_by,
            "acc": setup.accuracy.acc,
            "last_acc": setup.accuracy.last,
            "average_acc": setup.accuracy.average,
            "bwt": setup.accuracy.bwt,
            "fwt": transfer.forward_transfer(self._record),
            "validation_acc": self._validation_acc(),
            "accuracy_matrix": setup.accuracy.result(),
            **self._record,
            **self._extension_reports(),
            "warnings": list(setup.core.protection.overview().concerns()) if setup.core else [],
            "stores_old_data": None if self._config.plugins else method.stores_old_data,
            "state_bytes": self._state_bytes(),
            "peak_memory_bytes": machine.peak_memory(self._strategy.device),
            "test_examples": sum(len(each.dataset) for each in setup.benchmark.test_stream),
            "class_names": setup.class_names,
            "data": setup.benchmark.source,
            "machine": machine.describe(self._strategy.device),
        }

    def _state_bytes(self) -> int | None:
        """Return the bytes kept besides the model, or ``None`` if the user's code may keep more."""
        setup = self._setup
        if self._config.plugins or (
            isinstance(self._config.method, Imported) and not setup.projector
        ):
            return None
        states = [each.state_dict() for each in (setup.projector, setup.classifier) if each]
        return bytes_in(states) + (setup.baseline.state_bytes() if setup.baseline else 0)

    def _extension_reports(self) -> dict[str, Any]:
        """Return the entries of ``results.json`` that the method's extensions provide."""
        projector = self._setup.projector
        reports, entries = projector.extension_reports() if projector else {}, {}
        # Format 1 has these two at its top level.
        if isinstance(reports.get("trust_regions"), dict):
            entries["trust_regions"] = list(reports.pop("trust_regions").values())
            entries["task_spaces"] = reports.pop("task_spaces", {})
        return entries | ({"extensions": reports} if reports else {})

    def _validation_acc(self) -> float | None:
        """Return the figure to choose settings by: ACC on held-out data, or the last accuracy."""
        if "valid" not in self._setup.benchmark.streams:
            return None
        if plugin := plugin_of(self._strategy):
            # If the run resumed after its last task, no callback has set up task routing yet.
            plugin.before_eval(self._strategy)
        stream, scenario = self._setup.benchmark.valid_stream, self._setup.scenario
        by_examples = scenario == "class-incremental"
        return classifying.accuracy_on(self._strategy, stream[: self._setup.tasks], by_examples)

    def _checkpoint(self) -> dict[str, Any]:
        setup = self._setup
        return {
            "data": setup.benchmark.source["sha256"],
            "facts": tuple(setup.facts),
            "permutations": self._permutations(),
            "model": self._strategy.model.state_dict(),
            "projector": setup.projector.state_dict() if setup.projector else None,
            "scenario": setup.scenario,
            "classifier": setup.classifier
            and {
                "settings": setup.classifier.settings.model_dump(),
                "state": setup.classifier.state_dict(),
            },
            "baseline": setup.baseline.state_dict() if setup.baseline else None,
            "precision": setup.precision.state_dict() if setup.precision else None,
            "steps": self._strategy.clock.train_iterations,
            "accuracy_matrix": setup.accuracy.result(),
            "test_sets": setup.accuracy.test_sets,
            "record": self._record,
            "curves": self._charts.curves(),
        }

    def _permutations(self) -> list[Tensor | None]:
        """Return the order of each task's pixels, by which ``load_run`` prepares images."""
        if isinstance(self._config.benchmark, ImportedBenchmark):
            return []
        trained = self._setup.benchmark.test_stream[: self._strategy.clock.train_exp_counter]
        return [each.dataset.examples.permutation for each in trained]

    def _save_epoch(self, state: EpochState) -> None:
        self._charts.flush()
        state["data"] = self._setup.benchmark.source["sha256"]
        state["seconds"] = time.perf_counter() - self._task_started
        self._folder.save_epoch(state | {"curves": self._charts.curves()})

    def _resume_epoch(self, state: EpochState) -> None:
        self._task_started = time.perf_counter() - state["seconds"]
        self._charts.restore(state["curves"])
        self._charts.open()

    def _can_resume(self) -> bool:
        config = self._config
        return not (config.plugins or isinstance(config.method, Imported) or self._pieces)

    def _can_resume_within_a_task(self) -> bool:
        extensions = self._setup.core.extensions if self._setup.core else None
        stateful = [each for each in (self._setup.baseline, extensions) if each is not None]
        return self._can_resume() and all(each.resumes_within_a_task for each in stateful)

    def _resume(self) -> EpochState | None:
        """Restore the last finished task. Return the state of the next one's last epoch, if any."""
        peers, folder = self._peers, self._folder
        with peers.fail_together():
            folder.check_same_classifier(self._setup.scenario)
            stored = None if peers.rank else (folder.load_checkpoint(), folder.load_epoch())
        checkpoint, epoch = peers.broadcast(0, stored)
        if checkpoint is not None and not self._can_resume():
            part = "an online stream" if self._pieces else "your own strategy or plugin"
            print(f"Starting again: checkpoints hold no state of {part}.", file=sys.stderr)
            return None
        for state in filter(None, (checkpoint, epoch)):
            folder.check_same_data(state.get("data"), self._setup.benchmark.source["sha256"])
        try:
            if checkpoint is not None:
                self._restore(checkpoint)
            done = self._strategy.clock.train_exp_counter
            is_next = epoch is not None and epoch["clock"]["train_exp_counter"] == done
            return epoch if is_next and len(epoch["generators"]) == peers.count else None
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(
                f"The checkpoint in {folder.path} does not fit this config. "
                "Move it elsewhere to start again, or choose another --out."
            ) from error

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        setup, strategy = self._setup, self._strategy
        done = len(checkpoint["accuracy_matrix"])
        grow_heads(strategy, setup.benchmark.train_stream[:done])
        strategy.model.load_state_dict(checkpoint["model"])
        if setup.projector:
            setup.projector.load_state_dict(checkpoint["projector"])
        if classifier := setup.classifier:
            classifier.load_state_dict(checkpoint["classifier"]["state"])
            classifier.bind(strategy)
        if setup.baseline:
            if classifier:  # LwF's copy of the model must have the head's learned weights
                classifier.attach(strategy.model)
                classifier.detach()
            setup.baseline.restore(checkpoint["baseline"], strategy, self._endings(done))
        if classifier:
            classifier.attach(strategy.model)
        if setup.precision:
            setup.precision.load_state_dict(checkpoint["precision"])
        strategy.clock.train_iterations = checkpoint["steps"]
        strategy.clock.train_exp_counter = done
        sizes = {task: len(each.dataset) for task, each in enumerate(setup.benchmark.test_stream)}
        test_sets = checkpoint.get("test_sets", {"sizes": sizes, "is_blended": False})
        setup.accuracy.restore(checkpoint["accuracy_matrix"], test_sets=test_sets)
        self._record = checkpoint["record"]
        self._charts.restore(checkpoint["curves"])

    def _endings(self, tasks: int) -> Iterator[None]:
        """Put the strategy at the end of each finished task in turn, to refill a replay buffer."""
        strategy = self._strategy
        for task in range(tasks):
            strategy.experience = self._setup.benchmark.train_stream[task]
            strategy.clock.train_exp_counter = task
            self._seeding.after_training_exp(strategy)
            yield
