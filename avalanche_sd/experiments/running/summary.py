"""The short table that ends ``run``."""

from collections.abc import Sequence
from typing import Any

from avalanche_sd.experiments.titles import RECONSTRUCTION, classifier_title, title_of
from avalanche_sd.utils.variant import Variant


def summarise(results: Sequence[dict[str, Any]]) -> str:
    scores = {"acc": "ACC", "bwt": "BWT"}
    if all(each.get("scenario") == "class-incremental" and "last_acc" in each for each in results):
        scores = {"last_acc": "Last", "average_acc": "Average", **scores}
    headings = {key: f"   {title} %" for key, title in scores.items()}
    lines = [f"{'Method':<14}{''.join(headings.values())}{'Seconds':>10}{'Validation %':>14}"]
    for result in results:
        score = result.get("validation_acc")
        validation = "" if score is None else f"{score:.1f}"
        cells = "".join(f"{result[key]:>z{len(heading)}.1f}" for key, heading in headings.items())
        seconds = sum(result["seconds"])
        lines.append(f"{title_of(result['method']):<14}{cells}{seconds:>10.1f}{validation:>14}")
    lines.append("")
    if "last_acc" in scores:
        lines.append("Last: final accuracy on all test examples. Average: its mean over the tasks.")
    first = next(iter(scores.values()))
    lines += [
        "ACC: final test accuracy, mean over tasks. BWT: its change since each task was learned.",
        f"Validation: {first} on held-out training data, by which to choose settings.",
    ]
    lines += dict.fromkeys(
        "Class-incremental: the model predicts by "
        f"{classifier_title(result['classifier'], result.get('predicts_by'))}."
        for result in results
        if result.get("scenario") == "class-incremental"
    )
    if any(Variant.parse(result["method"]).decoupled for result in results):
        lines.append(RECONSTRUCTION)
    return "\n".join(lines)
