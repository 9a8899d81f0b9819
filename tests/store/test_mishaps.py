"""The checks are in `mishaps.py`. Here they get a process of their own, and must show that they met real trouble."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.store.scenarios import SCENARIOS


def run(action, root, wrapper=()):
    command = [*wrapper, sys.executable, "-m", "tests.store.mishaps", action, root]
    result = subprocess.run(command, capture_output=True, text=True, timeout=500, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout


def test_a_writer_that_is_killed_at_any_point_loses_nothing_and_can_repeat_itself(tmp_path):
    (tmp_path / "disk").mkdir()
    counts = json.loads(run("kill", tmp_path))
    assert counts.keys() == SCENARIOS.keys()
    for name, count in counts.items():
        assert count["kills"] > count["unacknowledged"] > 0
        assert count["littered"] or name in ("changes", "edit")


def test_a_full_disk_is_named_and_changes_nothing(tmp_path):
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=2m small "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path / "disk"]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("can't mount a small file system in a namespace")
    counts = json.loads(run("fill", tmp_path, on_small_disk))
    assert counts.keys() == SCENARIOS.keys()
    assert all(count["failures"] for count in counts.values())


def test_forked_writers_lose_nothing_and_keep_no_lock_of_their_parent(tmp_path):
    run("forks", tmp_path)
