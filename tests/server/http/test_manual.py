"""Runs the curl and JavaScript examples of docs/http.md, and holds `/openapi.json` to what the server does."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from PIL import Image

from nearvote.datasets import load_sample
from nearvote.index import Index
from nearvote.server import running
from tests.server.http.support import call, tensor

PAGE = (Path(__file__).parents[3] / "docs" / "http.md").read_text("utf-8")
SAMPLE = load_sample()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture
def server(tmp_path):
    digits = np.unique(SAMPLE.labels, return_inverse=True)[1]
    rows = np.flatnonzero(digits < 2)[:60]
    pets = np.array(["cat", "dog"])[digits[rows]]
    Index.build(SAMPLE.images[rows], pets, names=[f"{row}.jpg" for row in rows]).save(tmp_path / "pets")
    Index.build(SAMPLE.images[:200], digits[:200]).save(tmp_path / "digits")
    for name, digit in {"photo.jpg": 0, "fox.jpg": 5, "fox-2.jpg": 8, "seven.png": 7}.items():
        Image.fromarray(SAMPLE.images[digits == digit][-1]).save(tmp_path / name)
    with running({name: tmp_path / name for name in ("pets", "digits")}, http_port=0, writable=True) as server:
        yield server


def run(program, option, source, server, folder):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    assert set(re.findall(r"[\w.]+:\d+", source)) == {"localhost:8080"}
    source = source.replace("localhost:8080", server.http_address)
    environment = os.environ | {"no_proxy": "*"}
    return subprocess.check_output([program, *option, source], cwd=folder, env=environment, text=True, timeout=60)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_curl_examples(server, tmp_path):
    script = "".join(block for block in blocks("sh") if "curl" in block)
    replies = list(map(json.loads, run("bash", ["-ec"], script, server, tmp_path).splitlines()))
    assert len(replies) == script.count("curl ")
    assert not [reply for reply in replies if "error" in reply]
    ours, shown = replies[0]["results"][0], json.loads(blocks("json")[0])["results"][0]
    assert (ours["label"], ours.keys()) == (7, shown.keys())
    assert ours["neighbors"][0].keys() == shown["neighbors"][0].keys()
    assert [(one["name"], one["label"]) for one in replies[-2]["results"][0]["neighbors"]] == [("fox-1", "fox")]
    assert (replies[-1]["ids"], Index.open(tmp_path / "pets").info().k) == ([3, 4, 60, 62], 3)


def test_the_javascript_example(server, tmp_path):
    assert run("node", ["--input-type=module", "-e"], *blocks("js"), server, tmp_path) == "fox\n"


def test_the_openapi_document_is_valid_and_true_of_every_operation(server):
    document = call(server, "GET", "/openapi.json").json
    validate(document)
    image = tensor(SAMPLE.images[:2])
    bodies = {
        "add": {**image, "labels": "fox", "names": ["a", "b"], "attributes": {"store": ["oslo", None], "floor": 2}},
        "classify": image,
        "search": {"vectors": SAMPLE.images[0].ravel().tolist()},
        "remove": {"ids": [1]},
        "relabel": {"names": ["a"], "labels": ["cat"]},
        "rename": {"old": "dog", "new": "hound"},
        "set_defaults": {"k": 50, "reject": 0.1},
    }

    def check(value, part):
        part = document["components"]["responses"][part["$ref"].split("/")[-1]] if "$ref" in part else part
        Draft202012Validator(document | part["content"]["application/json"]["schema"]).validate(value)

    operations = [(path, *item) for path, methods in document["paths"].items() for item in methods.items()]
    assert len(operations) == 11
    for path, method, operation in [*operations, *operations[:2]]:  # the reads again, now with attributes
        if body := bodies.get(operation["operationId"]):
            check(json.loads(json.dumps(body)), operation["requestBody"])
        for name, status in (("pets", 200), ("none", 404 if "{name}" in path else 200)):
            reply = call(server, method.upper(), path.format(name=name), body)
            assert reply.status == status, reply.json
            check(reply.json, operation["responses"][str(status)])
