"""GPM+SD beside Avalanche's Naive and LwF on SplitCIFAR100, which has no task labels.

All three predict by the same classifier. SD is a reconstruction of Space Decoupling.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from avalanche.benchmarks.classic import SplitCIFAR100
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics, loss_metrics
from avalanche.logging import TensorboardLogger
from avalanche.models import SimpleCNN
from avalanche.training import LwF, Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_sd import GPMSD, ClassIncrementalPlugin
from avalanche_sd.streams import TensorBatches


def build_strategy(name: str, logger: TensorboardLogger, options: argparse.Namespace) -> Any:
    torch.manual_seed(options.seed)
    model = SimpleCNN(num_classes=100)
    arguments = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        "criterion": torch.nn.CrossEntropyLoss(),
        "train_epochs": options.epochs,
        "train_mb_size": 32,
        "eval_mb_size": 250,
        "device": options.device,
        "evaluator": EvaluationPlugin(
            accuracy_metrics(epoch=True, experience=True, stream=True),
            loss_metrics(epoch=True),
            forgetting_metrics(experience=True, stream=True),
            loggers=[logger],
        ),
    }
    faster = TensorBatches()  # optional: it makes the same kind of batches in less time
    if name == "GPM+SD":
        return GPMSD(**arguments, plugins=[faster])  # it adds the classifier by itself
    plugins = [faster, ClassIncrementalPlugin()]
    if name == "LwF":
        return LwF(**arguments, alpha=1.0, temperature=2.0, plugins=plugins)
    return Naive(**arguments, plugins=plugins)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder that holds cifar-100-python (default: download)")
    parser.add_argument("--tasks", type=int, default=10, choices=range(1, 11), help="stop early")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/split-cifar100"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    benchmark = SplitCIFAR100(10, seed=options.seed, dataset_root=options.data)
    print(f"{'Method':<8}{'Accuracy %':>12}{'Forgetting %':>14}")
    for name in ("Naive", "LwF", "GPM+SD"):
        logger = TensorboardLogger(options.out / name)
        strategy = build_strategy(name, logger, options)
        for task in range(options.tasks):
            strategy.train(benchmark.train_stream[task])
            metrics = strategy.eval(benchmark.test_stream[: task + 1])
        logger.writer.close()
        accuracy = 100 * metrics["Top1_Acc_Stream/eval_phase/test_stream/Task000"]
        forgetting = 100 * metrics["StreamForgetting/eval_phase/test_stream"]
        print(f"{name:<8}{accuracy:>12.1f}{forgetting:>14.1f}", flush=True)
    print(f"SD is a reconstruction. Charts: tensorboard --logdir={options.out}")


if __name__ == "__main__":
    main()
