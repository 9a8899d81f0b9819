"""Finding a model's files, and pinning them."""

import base64
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from nearvote.contract import ConflictError, InvalidInputError, NotFoundError, UnsupportedError
from nearvote.features import create_extractor, restore_extractor
from nearvote.index import Index
from tests.features.models import IMAGES, as_released, dinov2, saved

FILES = ["config.json", "preprocessor_config.json", "model.safetensors"]
COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path / "project/models/tiny", dinov2())
    return tmp_path / "project/models/tiny"


def test_an_index_takes_the_encoders_defaults_and_hides_its_path(folder, tmp_path):
    images = np.random.default_rng(2).integers(0, 256, (30, 16, 16, 3), np.uint8)
    Index.build(images, np.arange(30) % 3, features=str(folder)).save(tmp_path / "index")
    index = Index.open(tmp_path / "index")
    info = index.info()
    assert (info.features, info.metric, info.weights) == ("local/tiny", "cosine", "softmax")
    found = index.search(images[7], k=1)
    assert (found.ids.item(), found.distances.item()) == (7, 0)


def test_settings_survive_json_and_the_encoder_a_pickle(folder):
    encoder = create_extractor(folder, effort="fast")
    assert (
        restore_extractor(json.loads(json.dumps(encoder.settings()))) == encoder == pickle.loads(pickle.dumps(encoder))
    )


def test_the_fingerprint_is_that_of_the_first_release(folder):
    digests = b"".join(hashlib.sha256((folder / file).read_bytes()).digest() for file in FILES)
    (folder / "processor_config.json").write_text("{}")
    assert as_released(create_extractor(folder))["fingerprint"] == hashlib.sha256(digests).hexdigest()


@pytest.mark.parametrize("file", FILES)
def test_changed_files_are_refused(folder, file):
    settings = create_extractor(folder).settings()
    (folder / file).write_bytes((folder / file).read_bytes() + b" ")
    with pytest.raises(ConflictError, match="changed since the index was built"):
        restore_extractor(settings)(IMAGES, 1)


def test_another_computation_fails_the_probe(folder):
    settings = create_extractor(folder).settings()
    probe = np.frombuffer(base64.b64decode(settings["probe"]), "<f2")
    with pytest.raises(ConflictError, match="computes other embeddings here"):
        restore_extractor(settings | {"probe": base64.b64encode(np.roll(probe, 1).tobytes()).decode()})(IMAGES, 1)


@pytest.mark.parametrize("place", ["moved/models/tiny", "moved/indexes/tiny", "moved/indexes/shop/tiny", "elsewhere"])
def test_a_model_may_move_with_its_index(folder, tmp_path, place):
    Index.build(IMAGES, np.arange(9), features=str(folder), k=1).save(tmp_path / "project/indexes/shop")
    (tmp_path / "project").rename(tmp_path / "moved")
    (tmp_path / "moved/models/tiny").rename(tmp_path / place)
    saved(tmp_path / "moved/tiny", dinov2(num_hidden_layers=2))  # another model of that name is passed over
    index = Index.open(tmp_path / "moved/indexes/shop")
    if place == "elsewhere":
        shutil.rmtree(tmp_path / "moved/tiny")
        with pytest.raises(NotFoundError, match="models/tiny"):
            index.classify(IMAGES)
    else:
        assert index.classify(IMAGES).labels.tolist() == list(range(9))


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InvalidInputError, match="safetensors"):
        create_extractor(folder)


@pytest.mark.parametrize("file", FILES)
def test_cut_files_are_refused(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-20])
    with pytest.raises((InvalidInputError, UnsupportedError), match=r"can't load|is damaged"):
        create_extractor(folder)


@pytest.mark.parametrize(
    "change", [{"hidden_size": "16"}, {"num_attention_heads": 0}, {"patch_size": 32}, {"num_hidden_layers": 10**12}]
)
def test_a_config_that_makes_no_sense_is_refused(folder, change):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(UnsupportedError):
        create_extractor(folder, effort="plain")


def test_four_channels_are_refused(folder):
    with pytest.raises(InvalidInputError, match="3 channels, not 4"):
        create_extractor(folder)(np.zeros((1, 8, 8, 4), np.uint8), 1)


@pytest.mark.parametrize(
    ("name", "effort", "complaint"),
    [
        ("gradient", None, "'pixels', 'gradients'"),
        ("owner/model", "quick", "'fast', 'balanced', 'best'"),
        ("gradients", "fast", "effort goes with an encoder"),
    ],
)
def test_a_mistaken_option_lists_the_choices(name, effort, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        create_extractor(name, effort=effort)


@contextmanager
def hub(folder):
    """Serve the folder as the branch `safe` of the model `owner/tiny`. Yield the address, and a log of requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.command, self.path, self.headers["User-Agent"]))
            *start, revision, file = self.path.split("?")[0].split("/")
            if start == ["", "api", "models", "owner", "tiny"] and file in ("safe", COMMIT):
                listed = [{"rfilename": name} for name in [*FILES, "pytorch_model.bin", "model.py"]]
                body = json.dumps({"id": "owner/tiny", "sha": COMMIT, "siblings": listed}).encode()
            elif start == ["", "owner", "tiny", "resolve"] and revision in ("safe", COMMIT):
                body = (folder / file).read_bytes()
            else:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


PIN = """if True:
    import contextlib, sys
    from nearvote.features import create_extractor
    from nearvote.runtime import reporting
    done = []
    with reporting(lambda description, total: contextlib.nullcontext(done.append)):
        print(create_extractor(sys.argv[1]).settings()["revision"], sum(done))
"""


def test_downloads_are_shown_completed_and_kept_and_report_nothing(folder, tmp_path):
    def pin(name):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "CI"))}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub")}
        result = subprocess.run([sys.executable, "-c", PIN, name], env=environment, capture_output=True, text=True)
        return result.stdout.split() or result.stderr

    sizes = [(folder / file).stat().st_size for file in FILES]
    with hub(folder) as (address, requests):
        assert pin("owner/tiny@safe") == [COMMIT, str(sum(sizes))]
        weights = next((tmp_path / "hub").rglob("model.safetensors"))
        weights.resolve().unlink()
        weights.unlink()
        assert pin(f"owner/tiny@{COMMIT}") == [COMMIT, str(sizes[2])]
        assert all("owner/tiny" in path and "torch" not in agent for _, path, agent in requests)
        assert not any(path.endswith((".bin", ".py")) for _, path, _ in requests)
        requests.clear()
        assert (pin(f"owner/tiny@{COMMIT}"), requests) == ([COMMIT, "0"], [])
    assert pin("owner/tiny@safe") == [COMMIT, "0"]
    assert "'gradients' and 'pixels' need no model" in pin("owner/other")
