"""The settings of class-incremental learning, which the plugin and configs share."""

from typing import Literal

from avalanche_sd.utils.settings import Positive, Settings

#: What a benchmark that splits its classes into tasks can be asked for.
Scenario = Literal["task-incremental", "class-incremental"]


class ClassifierSettings(Settings):
    """See ``ClassIncrementalPlugin``, whose argument ``classifier`` is ``name`` here."""

    name: Literal["lda", "nearest-mean"] = "lda"
    head: str | None = None
    shrinkage: Positive = 0.05
    imprint_scale: Positive | None = None
    drift_ridge: Positive | Literal["auto"] | None = "auto"
