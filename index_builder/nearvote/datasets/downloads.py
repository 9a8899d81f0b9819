"""The data sets that can be asked for by name. They come from their publishers once, and are checked on every use."""

from pathlib import Path
from typing import NamedTuple

from nearvote.contract import DatasetError, StorageError, UnavailableError
from nearvote.runtime import cache_folder, step

_TIMEOUT_SECONDS = 30


class Published(NamedTuple):
    """Where a data set's files are, and their MD5 sums."""

    address: str
    files: dict[str, str]


PUBLISHED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Published(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/", {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
    ),
}


def download(name: str) -> Path:
    """The folder in the cache that holds a published data set, after fetching what it lacks."""
    import pooch
    import requests

    address, files = PUBLISHED[name]
    folder = cache_folder() / name
    cache = pooch.create(folder, address, registry={file: f"md5:{digest}" for file, digest in files.items()})
    for file in files:
        try:
            cache.fetch(file, downloader=_fetch)
        except requests.RequestException as error:
            cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
            raise UnavailableError(
                f"Can't download {address}{file} ({cause}). Try again, or put that file in {folder} yourself."
            ) from error
        except OSError as error:
            raise StorageError(f"Can't write to {folder}. Set NEARVOTE_CACHE to a folder with room.") from error
        except ValueError as error:
            raise DatasetError(f"{address}{file} does not have its published checksum, and was discarded.") from error
    return folder


def _fetch(url: str, target: str, _: object) -> None:
    """pooch's own downloader can report progress only to a tqdm bar."""
    import requests

    with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as reply, Path(target).open("wb") as file:
        reply.raise_for_status()
        with step(f"Downloading {url}", int(reply.headers.get("Content-Length", 0)) or None) as advance:
            for chunk in reply.iter_content(1 << 16):
                advance(file.write(chunk))
