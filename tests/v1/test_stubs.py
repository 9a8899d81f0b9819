import os
import subprocess
import sys
from pathlib import Path

from nearvote.v1 import classifier_pb2

ROOT = Path(__file__).parents[2] / "protos"


def test_committed_stubs_are_what_the_proto_generates(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}", *outputs, "nearvote/v1/classifier.proto"]
    plugins = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(command, check=True, env={**os.environ, "PATH": plugins})

    generated, committed = (
        {path.name: path.read_text() for path in (folder / "nearvote/v1").glob("*_pb2*")} for folder in (tmp_path, ROOT)
    )
    assert len(generated) == 4
    assert generated == committed


def test_overrides_can_be_told_from_their_absence():
    assert all(field.has_presence for field in classifier_pb2.Options.DESCRIPTOR.fields)
