import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from nearvote.contract import DatasetError, StorageError, UnavailableError
from nearvote.datasets import downloads, load
from tests.datasets.writers import check, noise, write, write_idx

IMAGES = noise(3, 5, 5)
REAL = dict(downloads.PUBLISHED)


@pytest.fixture
def requested(tmp_path, monkeypatch):
    """Publishes a small `mnist` from tmp_path/site on loopback. Gives the list of the paths asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    for prefix in ("train", "t10k"):
        write_idx(tmp_path / "site", prefix, IMAGES, [2, 0, 1], end=".gz")
    sums = {name: hashlib.md5((tmp_path / "site" / name).read_bytes()).hexdigest() for name in REAL["mnist"].files}
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as server:
        published = downloads.Published(f"http://127.0.0.1:{server.server_port}/", sums)
        monkeypatch.setitem(downloads.PUBLISHED, "mnist", published)
        monkeypatch.setenv("NEARVOTE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield asked
        server.shutdown()


def test_a_name_downloads_once_and_again_only_what_was_damaged(tmp_path, requested):
    check(load("mnist"), IMAGES, [2, 0, 1])
    check(load("mnist", "test"), IMAGES, [2, 0, 1])
    assert len(requested) == 4
    write(tmp_path / "cache/mnist/train-images-idx3-ubyte.gz", b"cut")
    check(load("mnist"), IMAGES, [2, 0, 1])
    assert requested[4:] == ["/train-images-idx3-ubyte.gz"]


def test_a_local_path_of_that_name_comes_first(tmp_path, requested):
    write_idx(tmp_path / "mnist", "train", IMAGES, [7, 7, 8])
    check(load("mnist"), IMAGES, [7, 7, 8])
    assert not requested


@pytest.mark.usefixtures("requested")
def test_a_wrong_checksum_keeps_nothing(tmp_path):
    write(tmp_path / "site/train-images-idx3-ubyte.gz", b"something else")
    with pytest.raises(DatasetError, match="checksum"):
        load("mnist")
    assert not list((tmp_path / "cache/mnist").iterdir())


@pytest.mark.usefixtures("requested")
def test_a_failed_download_says_where_to_put_the_file(tmp_path):
    (tmp_path / "site/train-images-idx3-ubyte.gz").unlink()
    with pytest.raises(UnavailableError, match=r"status 404.*put that file in .*cache"):
        load("mnist")


@pytest.mark.usefixtures("requested")
def test_a_cache_that_cannot_be_written_names_the_remedy(tmp_path):
    write(tmp_path / "cache", "a file")
    with pytest.raises(StorageError, match="NEARVOTE_CACHE"):
        load("mnist")
