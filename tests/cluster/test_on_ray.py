"""Ray starts only inside a network namespace with no route out, so its tests are the files in `sealed/`.

The namespace has its own process table too, so that no process of Ray's outlives them.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# A bridge without ports is a second interface that leads nowhere.
NETWORK = "ip link set lo up && ip link add second type bridge && ip address add 192.0.2.1/32 dev second"
SEALED = [*UNSHARE, "sh", "-c", f'{NETWORK} && ip link set second up && "$@"', "sh"]


@pytest.mark.parametrize("file", ["nodes.py", "local.py"])
def test_in_a_sealed_namespace(file, tmp_path):
    if not find_spec("ray"):
        pytest.skip("needs the ray extra")
    if not shutil.which("unshare") or subprocess.run([*SEALED, "true"], capture_output=True).returncode:
        pytest.skip("can't make a network namespace: needs Linux with user namespaces, unshare and ip")
    tests = Path(__file__).parent / "sealed" / file
    command = [
        sys.executable,
        "-m",
        "pytest",
        tests,
        "-x",
        "--durations=0",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}",
    ]
    result = subprocess.run([*SEALED, *command], capture_output=True, text=True, timeout=600)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "skipped" not in result.stdout.splitlines()[-1]
