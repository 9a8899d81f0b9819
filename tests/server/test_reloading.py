import queue
import shutil
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from nearvote.client import Client
from nearvote.contract import InvalidInputError
from nearvote.index import MANIFEST, Index
from nearvote.server import running
from nearvote.v1 import classifier_pb2 as pb
from nearvote.v1.classifier_pb2_grpc import ClassifierStub
from tests.server.support import REFERENCES, assert_same, health, metric, noise, small_index, tensor, wait_for


def stored(folder, shift=0):
    index = small_index(shift)
    index.save(folder, force=True)
    return index


@contextmanager
def following(folder):
    with running({"a": folder}, reload_seconds=0.01, metrics_port=0) as server, Client(server.address) as client:
        yield server, client


def assert_serves(client, index):
    wait_for(lambda: client.info().version == index.version)
    assert_same(client.classify(REFERENCES[:9]), index.classify(REFERENCES[:9]))


def failures(server):
    return metric(server, "nearvote_reloads_total", result="failed")


def test_add_remove_and_set_are_picked_up(tmp_path):
    index = stored(tmp_path)
    changes = [
        lambda: index.add(REFERENCES[:5], [-1] * 5),
        lambda: index.remove(index.ids[index.labels_of(index.ids) == 2]),
        lambda: index.set(k=9, weights="distance"),
    ]
    with following(tmp_path) as (server, client):
        for change in changes:
            change()
            index.save(tmp_path)
            assert_serves(client, index)
        assert (
            metric(server, "nearvote_index_info") == metric(server, "nearvote_index_info", version=index.version) == 1
        )


def test_a_rebuild_with_other_labels_and_another_shape(tmp_path):
    old, images = stored(tmp_path), noise(400, (5, 4, 3))
    with following(tmp_path) as (_, client):
        assert_serves(client, old)
        new = Index.build(images, ["x", "y"] * 200)
        new.save(tmp_path, force=True)
        wait_for(lambda: client.info().version == new.version)
        assert_same(client.classify(images), new.classify(images))


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip, lambda path: path.write_bytes(path.read_bytes()[:-9]), lambda path: path.unlink()]
)
@pytest.mark.parametrize("part", ["data", "manifest"])
def test_a_damaged_replacement_is_logged_once_and_taken_when_mended(tmp_path, caplog, damage, part):
    old, new = stored(tmp_path / "old"), stored(tmp_path / "whole", 10)
    shutil.copytree(tmp_path / "whole", tmp_path / "new")
    largest = max((tmp_path / "new").iterdir(), key=lambda path: path.stat().st_size)
    damage(victim := largest if part == "data" else tmp_path / "new" / MANIFEST)
    (link := tmp_path / "current").symlink_to("old")
    with following(link) as (server, client):
        (tmp_path / "next").symlink_to("new")
        (tmp_path / "next").replace(link)
        wait_for(lambda: victim.name in caplog.text)
        for _ in range(20):
            assert_serves(client, old)
        assert health(server.address) == "SERVING"
        assert failures(server) <= 2  # a look that straddles the swap counts too
        shutil.copy(tmp_path / "whole" / victim.name, victim)
        assert_serves(client, new)


def test_a_folder_that_is_copied_over_file_by_file(tmp_path):
    old, new = stored(tmp_path / "served"), Index.build(noise(200, seed=1), np.arange(200) % 3)
    new.save(tmp_path / "new")
    files = sorted(
        (
            path
            for path in (tmp_path / "new").iterdir()
            if path.name == MANIFEST or not (tmp_path / "served" / path.name).exists()
        ),
        key=lambda path: path.name != MANIFEST,
    )
    with following(tmp_path / "served") as (server, client):
        for path in files:
            before = failures(server)
            (tmp_path / "served" / path.name).write_bytes(path.read_bytes()[:50])
            wait_for(lambda before=before: failures(server) > before)
            assert_serves(client, old)
            shutil.copy(path, tmp_path / "served")
        assert_serves(client, new)


def test_a_config_map_of_swapped_links(tmp_path):
    def publish(name, shift):
        index = stored(tmp_path / name, shift)
        (tmp_path / "..data_tmp").symlink_to(name)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        for path in (tmp_path / name).iterdir():
            if not (tmp_path / path.name).is_symlink():
                (tmp_path / path.name).symlink_to(f"..data/{path.name}")
        return index

    publish("..1", 0)
    with following(tmp_path) as (_, client):
        for number in (2, 3):
            index = publish(f"..{number}", number)
            shutil.rmtree(tmp_path / f"..{number - 1}")
            assert_serves(client, index)


def test_a_continued_batch_keeps_its_version_which_is_then_closed(tmp_path, monkeypatch):
    closed, requests = [], queue.Queue()
    monkeypatch.setattr(Index, "close", lambda index: closed.append(index.version))
    old = stored(tmp_path)
    with following(tmp_path) as (server, client), grpc.insecure_channel(server.address) as channel:
        replies = ClassifierStub(channel).ClassifyStream(iter(requests.get, None), timeout=60)

        def version(continued):
            requests.put(pb.ClassifyRequest(tensor=tensor(REFERENCES[0]), continued=continued))
            return next(replies).version

        assert version(continued=True) == old.version
        with pytest.raises(InvalidInputError):
            client.classify(b"a failed call holds nothing back")
        new = stored(tmp_path, 10)
        assert_serves(client, new)
        assert (version(continued=True), closed) == (old.version, [])
        assert version(continued=False) == old.version
        wait_for(lambda: closed == [old.version])
        assert version(continued=False) == new.version
        requests.put(None)
    assert closed == [old.version, new.version]


def test_a_folder_of_indexes_gains_and_loses_them(tmp_path, caplog):
    first = stored(tmp_path / "first")
    stored(tmp_path / ".hidden")
    (tmp_path / "notes").mkdir()
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / MANIFEST).write_text("{")
    with following(tmp_path) as (server, client), Client(server.address, "second") as other:
        assert (server.indexes, "broken can't be used" in caplog.text) == (("first",), True)
        assert_serves(client, first)
        second = stored(tmp_path / "second", 10)
        wait_for(lambda: list(client.indexes()) == ["first", "second"])
        assert_serves(other, second)
        shutil.rmtree(tmp_path / "first")
        wait_for(lambda: list(client.indexes()) == ["second"])
        assert metric(server, "nearvote_index_info") == 1
    with pytest.raises(InvalidInputError, match="Two indexes"), running({"a": tmp_path, "second": second}):
        pass
