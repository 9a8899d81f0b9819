import io
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

from nearvote import contract
from nearvote.cli import messages, options
from nearvote.cli.app import COMMANDS
from nearvote.runtime import step
from nearvote.server import running


@pytest.mark.parametrize("name", ["Metric", "Kind", "Normalize", "Weights", "Ties"])
def test_choices_are_the_contracts(name):
    assert get_args(getattr(options, name)) == get_args(getattr(contract, name))


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from nearvote.cli import main; from nearvote.cli.app import COMMANDS;"
        "assert not any(main([*command, '--help']) for command in [[], *zip(COMMANDS)]);"
        "sys.exit(', '.join({'numpy', 'grpc', 'rich', 'PIL', 'numba'} & sys.modules.keys()) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(f"Usage: nearvote {name} " in done.stdout for name in COMMANDS)


def test_calling_a_server_loads_no_engine(shop):
    script = (
        "import sys; from nearvote.cli import main;"
        "sys.exit(main(['classify', sys.argv[1], 'photos']) or main(['info', sys.argv[1]]) or 'numba' in sys.modules)"
    )
    with running({"shop": "shop"}) as server:
        done = subprocess.run([sys.executable, "-c", script, server.address], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_no_arguments_give_the_help_and_version_a_number(nearvote):
    assert "nearvote demo" in nearvote("").out
    assert nearvote("--version").out[len("nearvote ")].isdigit()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bild photos", "Did you mean 'build'"),
        ("build photos", "--out"),
        ("build fotos --out new", "fotos"),
        ("build photos --out shop", "force"),
        ("build photos --out new --metric l3", "'--metric': 'l3' is not one of 'l2', 'l1', 'cosine'"),
        ("build unread --out new --recall 99", "at most 1"),
        ("build unread --out new --features pixels --weights softmax", "cosine"),
        ("build unread --out new --deskew", "gradients"),
        ("tune unread --metric l1,l7", "such as l2,l1,cosine, not 'l1,l7'"),
        ("build photos --out new --size big", "such as 28x28"),
        ("build photos --out new --k 31", "30"),
        ("build photos --out new --features hog", "'gradients'"),
        ("build photos --out new --ray local", "--shards"),
        ("classify shpo photos", "There is no folder shpo"),
        ("classify photos shop", "photos"),
        ("classify shop nothing.png", "nothing.png"),
        ("classify shop shop/nearvote.json", "nearvote.json"),
        ("classify shop photos --json --csv", "either"),
        ("classify shop photos --k 99 --skip-bad", "99"),
        ("classify shop photos --token-file absent", "absent: No such file"),
        ("evaluate shop --data photos --recall high", "such as 0.9,0.99,1"),
        ("evaluate shop --data photos --report shop/nearvote.json", "must end in .html"),
        ("evaluate shop --data photos --report absent/a.html", "no folder absent"),
        ("audit shop --ids leaks", "--test"),
        ("add shpo photos", "shpo"),
        ("add shop photos/Bag photos/Sneaker", "--label"),
        ("add shop photos/Bag", "--label"),
        ("add shop photos/Bag --label ''", "label is empty"),
        ("remove shop 30", "id 30"),
        ("set shop", "something to set"),
        ("set shop --recall 99", "at most 1"),
    ],
)
def test_a_mistake_gets_a_line_or_two_and_changes_nothing(nearvote, shop, line, message):
    before = {path: path.is_dir() or path.read_bytes() for path in Path().rglob("*")}
    nearvote(line, fails=message)
    assert {path: path.is_dir() or path.read_bytes() for path in Path().rglob("*")} == before


def test_ctrl_c_during_a_build_gives_one_line_and_no_index(tmp_path):
    script = f"""
import signal, sys, time
from nearvote import cli, datasets
from nearvote.search import Space
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
Space.fit = lambda *_: print(flush=True) or [time.sleep(0.01) for _ in range(6000)]
sys.exit(cli.main(["build", str(datasets.SAMPLE), "--out", {str(tmp_path / "index")!r}]))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        lines = [line for line in process.stderr.read().decode().splitlines() if "..." not in line]
    assert (process.returncode, lines[1:]) == (130, ["Interrupted."])  # the first says what was read
    assert not (tmp_path / "index" / "nearvote.json").exists()


def test_a_reader_that_has_left_is_no_error_to_report(shop):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "nearvote.cli", "set", "shop", "-k3"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_terminal_gets_bars_with_the_steps_own_text(monkeypatch):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    with messages.shown(), step("Reading [red]\x1b[2J", 4) as advance:
        advance(1)
        with step("Inner"):  # a new bar redraws them all
            pass
    assert "Reading [red]\\x1b[2J" in screen.getvalue()
    assert "25%" in screen.getvalue()


def test_a_log_gets_lines_for_long_steps_only(monkeypatch, capsys):
    with messages.shown(), step("Short", 1):
        pass
    monkeypatch.setattr(messages, "_FIRST_LINE_SECONDS", 0)
    said = ""
    with messages.shown(), step("Long", 4):
        while not said.endswith("\n"):
            said += capsys.readouterr().err
    assert said == "Long... 0%\n"


def test_a_message_is_one_write_so_that_threads_cannot_share_a_line(monkeypatch):
    writes = []
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=writes.append))
    messages.tell("One\nTwo")
    assert writes == ["One\nTwo\n"]
