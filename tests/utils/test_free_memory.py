"""A container or a Slurm job may use less memory than its machine has free."""

from pathlib import Path

import pytest

from avalanche_sd.utils.free_memory import free_memory

VERSION_1 = {
    "proc/self/cgroup": "5:memory:/job/step",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1800000",
    "sys/fs/cgroup/memory/job/memory.stat": "total_cache 5\ntotal_rss 1000000",
}
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": "1800000",
    "sys/fs/cgroup/job/memory.stat": "anon 1000000\nfile 5",
}


def free_memory_with(files, monkeypatch):
    def read_text(path):
        if not exists(path):
            raise FileNotFoundError(path)
        return f"{files[path.as_posix().lstrip('/')]}\n"

    def exists(path):
        return path.as_posix().lstrip("/") in files

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", read_text)
        patch.setattr(Path, "exists", exists)
        return free_memory()


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_what_is_left_of_an_enclosing_groups_limit_is_free(files, monkeypatch):
    assert free_memory_with(files, monkeypatch) == 800_000


@pytest.mark.parametrize("files", [{}, VERSION_2 | {"sys/fs/cgroup/job/memory.max": "max"}])
def test_without_a_limit_the_machines_memory_counts(files, monkeypatch):
    assert free_memory_with(files, monkeypatch) > 10**7
