"""Runs the examples in the README and the manual.

A page's `python` blocks run in order, in one namespace, and so does each `nearvote` command in its shell blocks. The
page starts in a copy of `workspace`, and `localhost:50051` stands for a live server of its two indexes. `serve` and
`demo`, and any block under a `<!-- not run: why -->` line, are only parsed.
"""

import re
import shlex
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

from nearvote.cli import main
from nearvote.cli.app import COMMANDS, create_app
from nearvote.datasets import load, load_sample
from nearvote.index import Index
from nearvote.server import running
from tests.evaluation.support import brief_timing, save_pictures  # noqa: F401

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SERVER = re.compile(r"(localhost|127\.0\.0\.1):50051")
# Another server, Ray, or a download. An example that needs one must be marked as not run.
OUTSIDE = re.compile(r"[\w\]]:\d{3,5}\b(?!\])|--ray|_on_ray|facebook/|(?<![\w/-])(mnist|fashion-mnist|cifar10)\b")
CLI = typer.main.get_command(create_app())


def examples(page):
    """Each example as (is run, language, text). A command is an example of its own."""
    for is_skipped, language, text in BLOCK.findall(page):
        if language == "python":
            yield not is_skipped, language, text
        elif language in ("sh", "bash", "console"):
            for line in re.findall(r"^(?:\$ )?nearvote (.*)", text.replace("\\\n", ""), re.MULTILINE):
                yield not is_skipped and line.split()[0] not in ("serve", "demo"), "sh", line


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Small stand-ins for the files that examples name."""
    folder, sample = tmp_path_factory.mktemp("workspace"), load_sample()
    digits = np.unique(sample.labels, return_inverse=True)[1].astype(np.uint8)
    raw = folder / "data" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for prefix, rows in {"train": slice(600), "t10k": slice(600, 700)}.items():
        for name, array in {"images-idx3": sample.images[rows], "labels-idx1": digits[rows]}.items():
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (raw / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
    for digit, place in enumerate(("photos/cat", "photos/dog", "photos/bird", "new-photos/fox")):
        images = sample.images[digits == digit][:20, :, :, None].repeat(3, axis=3)
        save_pictures((folder / place).parent, images, [Path(place).name] * len(images))
    Image.fromarray(sample.images[digits == 0][20]).resize((90, 80)).convert("RGB").save(folder / "photo.jpg")
    for name, source in {"digits": "data/MNIST", "pets": "photos"}.items():
        data = load(folder / source)
        Index.build(data.images, data.labels, names=data.names).save(folder / name)
    return folder


@pytest.fixture(scope="module")
def address(workspace):
    with running({name: workspace / name for name in ("digits", "pets")}) as server:
        yield server.address


@pytest.mark.usefixtures("brief_timing")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, workspace, address, tmp_path, monkeypatch):
    found = list(examples(page.read_text("utf-8")))
    built = re.findall(r"(?:--out |save\(\")(digits|pets)\b(?!-)", "\n".join(text for runs, _, text in found if runs))
    opened = re.findall(r"open\(\"(digits|pets)\"", "\n".join(text for _, _, text in found).partition("save(")[0])
    shutil.copytree(workspace, tmp_path / "work", ignore=shutil.ignore_patterns(*set(built) - set(opened)))
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("NEARVOTE_TOKEN", raising=False)
    namespace = {"__name__": "__main__"}
    for runs, language, text in found:
        assert not (runs and OUTSIDE.search(SERVER.sub("", text))), f"This example reaches outside the test:\n{text}"
        text = SERVER.sub(address, text)
        if language == "python":
            code = compile(text, page.name, "exec")
            if runs:
                exec(code, namespace)
            continue
        words = shlex.split(text, comments=True)
        if runs:
            assert main(words) == 0, f"nearvote {text}"
        else:
            CLI.commands[words[0]].make_context(words[0], words[1:])


def test_examples_are_found_and_marks_are_heeded():
    page = "```sh\npip install x\nnearvote info \\\n a\nnearvote serve a\n```\n<!-- not run: x -->\n```python\n1\n```\n"
    assert list(examples(page)) == [(True, "sh", "info  a"), (False, "sh", "serve a"), (False, "python", "1\n")]


def test_the_reference_names_every_option_and_no_other():
    commands = {name: CLI.commands[name] for name in COMMANDS if name != "serve"}  # serve's are in service.md
    real = {flag for command in commands.values() for parameter in command.params for flag in parameter.opts}
    named = set(re.findall(r"(?<![\w-])--\w[\w-]*", (ROOT / "docs" / "reference.md").read_text("utf-8")))
    assert named - {"--help", "--version", "--no-balance", "--no-learn"} == {
        flag for flag in real if flag.startswith("--")
    }
