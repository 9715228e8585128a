"""Parses the command line. Each command is imported when it runs, so that ``--help`` is quick."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from avalanche_sd import __version__
from avalanche_sd.errors import InputError, suggest
from avalanche_sd.experiments.config.presets import is_config_path, presets
from avalanche_sd.experiments.exits import exit_status

_EXAMPLES = [
    "run",
    "run cifar100-10-short/gpm-sd --data ~/data",
    "run pmnist/gpm seed=1 train.epochs=2 benchmark.first_tasks=3",
    "compare digits --methods naive,ewc,gpm,gpm-sd --seeds 0-2",
    "compare digits --methods gpm,sgp --grid train.lr=0.03,0.1,0.3 --select validation",
    "report runs/compare/digits",
    "check --device cuda",
]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    return exit_status(lambda: _dispatch(sys.argv[1:] if argv is None else list(argv)))


def _dispatch(argv: list[str]) -> None:
    commands = {"run": _run, "compare": _compare, "report": _report, "check": _check, "list": _list}
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise InputError(f"unknown command {argv[0]!r}. {suggest(argv[0], commands)}")
    parser = _parser()
    # With subcommands, argparse leaves over the words that follow an option.
    options, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.overrides = [*getattr(options, "overrides", ()), *rest]
    commands[options.command](options)


def _run(options: argparse.Namespace) -> None:
    from avalanche_sd.experiments.running.launch import launch

    words = [word for word in (options.config, *options.overrides) if word is not None]
    has_config = bool(words) and ("=" not in words[0] or is_config_path(Path(words[0])))
    config = words.pop(0) if has_config else None
    launch(config, words, options.data, options.out, options.device)


def _compare(options: argparse.Namespace) -> None:
    from avalanche_sd.experiments.comparing import Resources, compare
    from avalanche_sd.experiments.comparing.plan import Request
    from avalanche_sd.experiments.config.documents import parse_override

    # argparse puts overrides that follow --methods or --seeds into those lists.
    taken = [word for word in (*options.methods, *options.seeds) if _is_override(word)]
    methods, seeds = (
        _split(word for word in words if word not in taken)
        for words in (options.methods, options.seeds)
    )
    words = [*options.overrides, *taken]
    for_slurm = [word for word in words if word.startswith("slurm.")]
    if not methods or not seeds:
        raise InputError("--methods and --seeds each need one or more, such as gpm,ewc and 0-2.")
    if for_slurm and not options.slurm:
        raise InputError(f"{for_slurm[0]} is a setting of --slurm. Pass that too.")
    if options.jobs is not None and options.jobs < 1:
        raise InputError(f"--jobs: should be at least 1 (got {options.jobs}).")
    slurm = dict(parse_override(word.removeprefix("slurm.")) for word in for_slurm)
    overrides = [word for word in words if word not in for_slurm]
    compare(
        Request(options.benchmark, methods, seeds, options.grid, overrides),
        options.data,
        options.out,
        Resources(_split([options.device or ""]), options.jobs, slurm if options.slurm else None),
        selects=options.select is not None,
        base=options.base,
    )


def _report(options: argparse.Namespace) -> None:
    from avalanche_sd.experiments.reports import report

    report(options.folder, options.out, options.base, selects=options.select is not None)


def _check(options: argparse.Namespace) -> None:
    from avalanche_sd.experiments.checking import check

    check(options.device, _split(options.methods), options.out)


def _list(options: argparse.Namespace) -> None:
    by_benchmark = groupby(presets(), lambda name: name.partition("/")[0])
    print("\n\n".join("\n".join(names) for _, names in by_benchmark))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="avalanche-sd", description="Gradient-projection continual learning.", **_style()
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="train a method on a benchmark", **_style("run"))
    run.add_argument(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="a preset or a YAML file; without it, Naive, GPM and GPM+SD are compared on digits",
    )
    _add_training_options(run)
    run.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: cuda if present)")

    compare = commands.add_parser(
        "compare", help="train methods over seeds, and report", **_style("compare")
    )
    compare.add_argument(
        "benchmark", metavar="BENCHMARK", help="such as cifar100-10-short, or a YAML file"
    )
    _add_training_options(compare)
    compare.add_argument(
        "--methods",
        nargs="+",
        default=["naive,gpm,gpm-sd"],
        metavar="NAME",
        help="names, YAML files or import paths (default: naive,gpm,gpm-sd)",
    )
    compare.add_argument(
        "--seeds", nargs="+", default=["0-2"], metavar="N", help="numbers or ranges (default: 0-2)"
    )
    compare.add_argument(
        "--grid", action="append", default=[], metavar="key=a,b", help="may be repeated"
    )
    _add_table_options(
        compare, "run the grid on the first seed, and the rest at each method's best"
    )
    compare.add_argument("--device", help="cpu, or cuda:0,cuda:1,... (default: all GPUs, if any)")
    compare.add_argument(
        "--jobs", type=int, metavar="N", help="runs at once (default: one for each GPU or core)"
    )
    compare.add_argument(
        "--slurm", action="store_true", help="submit to Slurm; set slurm.partition=... and the like"
    )

    report = commands.add_parser(
        "report", help="make tables and figures of results", **_style("report")
    )
    report.add_argument("folder", type=_path, metavar="DIR", help="is searched for results")
    report.add_argument("--out", type=_path, metavar="DIR", help="(default: DIR/report)")
    _add_table_options(report, "show each method only at its best settings")

    check = commands.add_parser(
        "check", help="test and time every method on a device", **_style("check")
    )
    check.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: cuda if present)")
    check.add_argument("--methods", nargs="+", default=[], metavar="NAME", help="(default: all)")
    check.add_argument("--out", type=_path, metavar="FILE", help="also write the table there")
    commands.add_parser("list", help="show the presets")
    return parser


def _style(command: str = "") -> dict[str, Any]:
    """Return a parser's arguments, with the examples of one command or of all."""
    examples = [f"  avalanche-sd {each}" for each in _EXAMPLES if each.startswith(command)]
    return {
        "epilog": "\n".join(["examples:", *examples]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,  # an abbreviation would break when an option is added
    }


def _add_training_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.lr=0.1")
    command.add_argument(
        "--data",
        type=_path,
        metavar="PATH",
        help="the data set's folder or archive, or a folder that holds it (default: download)",
    )
    command.add_argument(
        "--out",
        type=_path,
        metavar="DIR",
        help="where results go, and where runs resume from (default: under runs/)",
    )


def _add_table_options(command: argparse.ArgumentParser, effect: str) -> None:
    command.add_argument("--select", choices=["validation"], help=f"by validation ACC: {effect}")
    command.add_argument(
        "--base",
        metavar="METHOD",
        help="show gains over it (default: the same without SD, or naive)",
    )


def _is_override(word: str) -> bool:
    """Return whether a word is ``key=value``, and not a list of files with = in their names."""
    return any("=" in part and not Path(part).is_file() for part in _split([word]))


def _path(text: str) -> Path:
    if not text:  # an unset shell variable, which would mean the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _split(words: Iterable[str]) -> list[str]:
    return [part.strip() for word in words for part in word.split(",") if part.strip()]
