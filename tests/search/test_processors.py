"""Kernels compiled for other processors give the same bits. Each test is a cold compile, so it checks the cache too."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

from tests.search.fingerprint import fingerprint

ROOT = Path(__file__).parents[2]
HASWELL = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt")
NOTICE = "Compiling kernels"


@pytest.fixture(scope="module")
def native():
    return fingerprint()


def run(module, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {name: str(value) for name, value in variables.items()}
    result = subprocess.run([sys.executable, "-m", module], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.skipif(not all(map(get_host_cpu_features().get, HASWELL)), reason="this processor lacks AVX2")
def test_avx2_and_a_cache_that_spares_the_next_process(native, tmp_path):
    features = ",".join(f"+{feature}" for feature in HASWELL)
    variables = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": tmp_path}
    first = run("tests.search.fingerprint", **variables)
    assert first.stdout.splitlines()[:2] == [native, "haswell"]
    assert first.stderr.count(NOTICE) == 1

    again = "import numpy as np, tests.search.judging as j; x = np.eye(9, dtype='u1'); j.build(x, calibrate=False)"
    (tmp_path / "again.py").write_text(again + ".search(x, 1)")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert NOTICE not in run("again", PYTHONPATH=path, **variables).stderr


def test_a_generic_processor_and_no_folder_to_cache_in(native, tmp_path):
    # Permission bits don't stop root. A file in a folder's place stops everyone.
    install, blocked = tmp_path / "install", tmp_path / "file"
    shutil.copytree(ROOT / "index_builder", install, ignore=shutil.ignore_patterns("__pycache__", "sample"))
    for path in [blocked, *(package.with_name("__pycache__") for package in install.rglob("__init__.py"))]:
        path.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked / "folder")

    result = run("tests.search.fingerprint", NUMBA_CPU_NAME="generic", PYTHONPATH=install, **homes)
    assert result.stdout.splitlines() == [native, "generic", str(install / "nearvote/search/__init__.py")]
    assert result.stderr.count(NOTICE) == 1
    assert not list(tmp_path.rglob("*.nbi"))
