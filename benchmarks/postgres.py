"""PostgreSQL with pgvector, as a peer: a throw-away server on loopback, with its default durability.

Its programs are found through PATH. conda-forge has them: `micromamba create -p pg -c conda-forge pgvector`.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psycopg
from pgvector.psycopg import register_vector

_OPERATORS = {"l2": ("vector_l2_ops", "<->"), "l1": ("vector_l1_ops", "<+>"), "cosine": ("vector_cosine_ops", "<=>")}
_SETTINGS = {"shared_buffers": "1GB", "maintenance_work_mem": "1GB", "unix_socket_directories": ""}  # all in memory


@contextmanager
def postgres() -> Iterator[str]:
    """Run a server, and give the text that connects to it."""
    if not shutil.which("initdb"):
        sys.exit("Put PostgreSQL with pgvector on PATH; docs/performance.md says how.")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, password = free.getsockname()[1], secrets.token_hex()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        Path(folder, "password").write_text(password)
        quietly = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        creation = [
            "initdb",
            "-Ddata",
            "-Ubench",
            "-Ascram-sha-256",
            "--pwfile=password",
            "-EUTF8",
            "--no-locale",
            "-N",
        ]
        subprocess.run(creation, check=True, **quietly)
        settings = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        command = ["postgres", "-Ddata", "-h127.0.0.1", f"-p{port}", "--log_min_messages=panic", *settings]
        with subprocess.Popen(command, **quietly) as server:
            try:
                address = f"host=127.0.0.1 port={port} user=bench password={password} dbname=postgres"
                with _first_connection(address) as connection:
                    connection.execute("CREATE EXTENSION vector")
                yield address
            finally:
                server.send_signal(signal.SIGQUIT)


def _first_connection(address: str) -> psycopg.Connection:
    for _ in range(300):
        try:
            return psycopg.connect(address, autocommit=True)
        except psycopg.OperationalError:
            time.sleep(0.1)
    sys.exit("PostgreSQL did not start.")


class Vectors:
    """One connection to a table of labelled, named vectors with an HNSW index. Statements are prepared, and binary."""

    def __init__(self, address: str, metric: str = "cosine", table: str = "items") -> None:
        self.connection = psycopg.connect(address, autocommit=True, prepare_threshold=0)
        register_vector(self.connection)
        self._cursor = self.connection.cursor(binary=True)
        self._table, (self._operators, self._distance) = table, _OPERATORS[metric]

    def create(self, vectors: np.ndarray, labels: np.ndarray, m: int = 16, ef_construction: int = 64) -> None:
        """Load the table, with ids from 0, and then index it. The index's options are pgvector's defaults."""
        run, table = self._cursor.execute, self._table
        columns = f"name text UNIQUE, label text, embedding vector({vectors.shape[1]}) STORAGE PLAIN"
        run(f"CREATE TABLE {table} (id bigint GENERATED ALWAYS AS IDENTITY (MINVALUE 0) PRIMARY KEY, {columns})")
        with self._cursor.copy(f"COPY {table} (label, embedding) FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["text", "vector"])
            for label, vector in zip(labels.tolist(), vectors, strict=True):
                copy.write_row([str(label), vector])
        options = f"m = {m}, ef_construction = {ef_construction}"
        run(f"CREATE INDEX ON {table} USING hnsw (embedding {self._operators}) WITH ({options})")
        run(f"ANALYZE {table}")
        run("CHECKPOINT")

    def set_effort(self, ef_search: int) -> None:
        """How widely this connection's searches look."""
        self._cursor.execute(f"SET hnsw.ef_search = {ef_search}")

    def search(self, vector: np.ndarray, k: int) -> list[tuple[int, str, float]]:
        """The id, label and distance of the k nearest."""
        query = f"SELECT id, label, embedding {self._distance} %b AS distance FROM {self._table} ORDER BY distance"
        return self._cursor.execute(f"{query} LIMIT {k}", [vector]).fetchall()

    def add(self, vector: np.ndarray, label: object, name: str) -> int:
        """Commit one row, and return its id."""
        query = f"INSERT INTO {self._table} (name, label, embedding) VALUES (%s, %s, %b) RETURNING id"
        return self._cursor.execute(query, [name, str(label), vector]).fetchone()[0]

    def close(self) -> None:
        """Close the connection."""
        self.connection.close()
