"""The fields of a results file that reports use."""

from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator


class Result(BaseModel):
    """The contents of a ``results.json``. The fields with a default are absent from some files."""

    model_config = ConfigDict(allow_inf_nan=False)

    method: str
    acc: float
    bwt: float
    accuracy_matrix: list[list[float]]
    config: dict[str, Any]
    data: dict[str, Any]
    seconds: list[float]
    scenario: str | None = None
    classifier: dict[str, Any] | None = None
    predicts_by: str | None = None
    last_acc: float | None = None
    average_acc: float | None = None
    epochs: list[int] = []
    machine: dict[str, Any] = {}
    dimensions: list[dict[str, dict[str, float]]] = []
    overlaps: list[dict[str, dict[str, float]]] = []
    warnings: list[str] = []
    fwt: float | None = None
    validation_acc: float | None = None
    stores_old_data: bool | None = False
    state_bytes: int | None = None
    peak_memory_bytes: int | None = None
    test_examples: int | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        lengths = [len(row) for row in self.accuracy_matrix]
        if not lengths or lengths != list(range(1, len(lengths) + 1)):
            raise ValueError("the accuracy matrix is no triangle")
        if not isinstance(self.config["benchmark"]["name"], str) or self.seed < 0:
            raise ValueError("the config is incomplete")
        return self

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def data_digest(self) -> str:
        """A digest of the data that does not depend on the seed, or "" if none was recorded."""
        key = "sha256_at_seed_0" if self.data.get("layout") == "imported" else "sha256"
        return str(self.data.get(key, ""))

    @property
    def curve(self) -> list[float]:
        """After each task, the mean accuracy on the tasks so far."""
        return [fmean(row) for row in self.accuracy_matrix]

    @property
    def learning_accuracy(self) -> float:
        return fmean(row[-1] for row in self.accuracy_matrix)

    @property
    def incremental_accuracy(self) -> float:
        return fmean(self.curve)
