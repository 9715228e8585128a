"""The short table that ends ``run``."""

from collections.abc import Sequence
from typing import Any

from avalanche_sd.experiments.reports.result import RECONSTRUCTION, classifier_title, title_of
from avalanche_sd.utils.variant import Variant


def summarise(results: Sequence[dict[str, Any]]) -> str:
    lines = [f"{'Method':<14}{'ACC %':>8}{'BWT %':>8}{'Seconds':>10}{'Validation %':>14}"]
    for result in results:
        score = result.get("validation_acc")
        validation = "" if score is None else f"{score:.1f}"
        lines.append(
            f"{title_of(result['method']):<14}"
            f"{result['acc']:>8.1f}{result['bwt']:>z8.1f}{sum(result['seconds']):>10.1f}{validation:>14}"
        )
    lines += [
        "",
        "ACC: final test accuracy, mean over tasks. BWT: its change since each task was learned.",
        "Validation: ACC on held-out training data, by which to choose settings.",
    ]
    lines += dict.fromkeys(
        f"Class-incremental: the model predicts by {classifier_title(result['classifier'])}."
        for result in results
        if result.get("scenario") == "class-incremental"
    )
    if any(Variant.parse(result["method"]).decoupled for result in results):
        lines.append(RECONSTRUCTION)
    return "\n".join(lines)
