import gc
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Importing Avalanche writes to the home folder, so tests get one of their own.
_HOME = tempfile.TemporaryDirectory(prefix="avalanche-sd-home-")
os.environ["HOME"] = _HOME.name
os.environ.pop("XDG_CACHE_HOME", None)

pytest.register_assert_rewrite("tests.support")
torch.set_num_threads(1)
# The imports make half a million objects, which the collector would otherwise visit very often.
gc.set_threshold(50_000)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Accelerate and the compiler ask for full collections, which would take a second each."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _digits_are_parsed_once():
    """Most runs read scikit-learn's digits, and only ever copy from them."""
    from sklearn import datasets

    datasets.load_digits = cache(datasets.load_digits)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    def refuse(url, *args, **kwargs):
        pytest.fail(f"a test tried to download {url}")

    monkeypatch.setattr("torchvision.datasets.utils.download_url", refuse)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # an import path adds its folder
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a test edits files within a second
    yield
    from tests.support.own_parts import forget_modules_in

    forget_modules_in(tmp_path)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param)


@pytest.fixture
def fast_steps():
    from tests.support.costs import watching_the_fast_path

    with watching_the_fast_path() as taken:
        yield taken


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("AVALANCHE_SD_DATA")
    if not folder:
        pytest.skip("set AVALANCHE_SD_DATA to a folder that holds CIFAR-100 and MNIST")
    return Path(folder)


@pytest.fixture
def forking(monkeypatch):
    """Python programs that the test starts, and those that they start, skip the slow imports."""
    from tests.support.processes import ForkingPopen

    monkeypatch.setattr("subprocess.Popen", ForkingPopen)


@pytest.fixture
def blank_figures(monkeypatch):
    """Drawing is slow, so each figure's file is only a mark."""
    mark = b"Matplotlib"
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(mark))


@pytest.fixture
def runs_here(monkeypatch):
    """Has ``compare`` train in this process, as starting others is slow. Lists the runs' names."""
    from avalanche_sd.experiments.comparing import local, worker

    def run_all(jobs, *_):
        for job in jobs:
            names.append(job.name)
            worker.train(*job.arguments("cpu"))
            yield job

    names = []
    monkeypatch.setattr(local, "run_all", run_all)
    return names
