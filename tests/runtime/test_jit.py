"""The cache of compiled kernels, when its files or its disk fail."""

import errno
import importlib.util
import multiprocessing
import sys
import threading

import pytest
from numba.core.caching import IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock

SOURCE = "from nearvote.runtime.jit import kernel\n@kernel\ndef double(value):\n    return value + value\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives a kernel as a new process would have it: with nothing compiled, and the cache as it was left."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "doubling.py").write_text(SOURCE)

    def start():
        spec = importlib.util.spec_from_file_location("doubling", tmp_path / "doubling.py")
        monkeypatch.setitem(sys.modules, "doubling", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.double

    return start


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_cut_file_is_compiled_again_once(start, tmp_path, suffix, share):
    start()(2)
    (file,) = tmp_path.rglob(f"*{suffix}")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    for hits in (0, 1):
        double = start()
        assert (double(2), double.stats.cache_hits.total()) == (4, hits)


def test_a_full_disk_leaves_no_entry_for_code_that_was_not_written(start, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    start()(2)
    next(tmp_path.rglob("*.nbi")).unlink()  # the next entry takes the name of the code for integers
    with monkeypatch.context() as full:
        full.setattr(IndexDataCacheFile, "_save_data", refuse)
        assert start()(1.25) == 2.5
    assert start()(1.25) == 2.5


@pytest.mark.skipif(sys.platform != "linux", reason="forking beside threads is unsafe elsewhere")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_compilation_can_compile(start):
    def compile_slowly():
        with global_compiler_lock:
            begun.set()
            threading.Event().wait(0.2)

    double, begun = start(), threading.Event()
    threading.Thread(target=compile_slowly).start()
    begun.wait()
    child = multiprocessing.get_context("fork").Process(target=double, args=(2,), daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
