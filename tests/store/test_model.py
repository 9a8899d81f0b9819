"""Any run of changes, compactions and reopenings answers as brute force over a plain list does."""

import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from nearvote.contract import InvalidInputError, NotFoundError
from nearvote.index import Index, stored_info
from nearvote.store import compaction, durable, memory
from tests import oracle

WIDTH = 6
CLASSES = ["ant", "bee", "cow", "dog", "elk"]
ROWS = {
    "few": lambda rng, count: rng.integers(3, size=(count, WIDTH), dtype=np.uint8),
    "bytes": lambda rng, count: rng.integers(256, size=(count, WIDTH), dtype=np.uint8),
    "mixed": lambda rng, count: rng.integers(0, 9, (count, WIDTH)) / rng.choice([1, 4], (count, 1)),
}
SIZES = st.integers(1, 4) | st.integers(1, 40)
CLASS_FILTERS = st.none() | st.lists(st.sampled_from(CLASSES), min_size=1, max_size=3)
ATTRIBUTE_FILTERS = st.fixed_dictionaries(
    {}, optional={"shop": st.sampled_from(["a", "b", ["a", "c"]]), "year": st.sampled_from([1, [1, 2]])}
)


def passes(row, classes, where):
    wanted = ((row[name], values if isinstance(values, list) else [values]) for name, values in where.items())
    return (classes is None or row["label"] in classes) and all(value in values for value, values in wanted)


class Model(RuleBasedStateMachine):
    """`writer` makes the changes, and `reader` only follows the folder."""

    kind = shards = None

    @initialize(metric=st.sampled_from(["l2", "l1"]), count=st.sampled_from([0, 5, 200]), seed=st.integers(0, 999))
    def build(self, metric, count, seed):
        self.root = Path(tempfile.mkdtemp())
        self.folder, self.metric, self.rng = self.root / "0", metric, np.random.default_rng(seed)
        self.rows, self.next_id = {}, 0
        count = count or 5 * (self.shards > 1)
        images, labels, more = self.new_rows("bytes", count, named=True)
        options = {"metric": metric, "kind": self.kind, "shards": self.shards, "recall": 1}
        Index.build(images, labels, **more, **options).save(self.folder)
        self.writer, self.reader = Index.open(self.folder, writable=True), Index.open(self.folder)

    def teardown(self):
        if hasattr(self, "writer"):
            self.writer.close()
            self.reader.close()
            shutil.rmtree(self.root)

    def new_rows(self, values, count, named):
        images, labels = ROWS[values](self.rng, count), self.rng.choice(CLASSES, count).tolist()
        shops = self.rng.choice(np.array(["a", "b", "c", None]), count).tolist()
        years = self.rng.integers(3, size=count).tolist() if named else [None] * count
        names = [f"n{self.next_id + row}" if named else "" for row in range(count)]
        for row, (image, label, name, shop, year) in enumerate(zip(images, labels, names, shops, years, strict=True)):
            self.rows[self.next_id + row] = {"image": image, "label": label, "name": name, "shop": shop, "year": year}
        self.next_id += count
        if named:
            return images, labels, {"names": names, "attributes": {"shop": shops, "year": years}}
        return images, labels, {"attributes": {"shop": shops}}

    def some(self, count):
        """Ids, and the same references as a caller might give them."""
        ids = self.rng.permutation(list(self.rows))[:count].tolist()
        return ids, [self.rows[one]["name"] or one if one % 2 else one for one in ids]

    @rule(values=st.sampled_from(list(ROWS)), count=SIZES, named=st.booleans(), twice=st.booleans())
    def add(self, values, count, named, twice):
        images, labels, more = self.new_rows(values, count, named)
        for _ in range(1 + twice):
            ids = self.writer.add(images, labels, **more, request_id=f"add {self.next_id}" if twice else None)
            assert ids.tolist() == list(range(self.next_id - count, self.next_id))

    @precondition(lambda self: self.rows)
    @rule(count=SIZES)
    def remove(self, count):
        ids, references = self.some(count)
        assert self.writer.remove(references).tolist() == sorted(ids)
        self.rows = {one: row for one, row in self.rows.items() if one not in ids}

    @rule(classes=CLASS_FILTERS, where=ATTRIBUTE_FILTERS)
    def remove_matching(self, classes, where):
        ids = [one for one, row in self.rows.items() if passes(row, classes, where)]
        held = {row["label"] for row in self.rows.values()}
        if not ids or not held.issuperset(classes or ()) or not (classes or where):
            with pytest.raises((NotFoundError, InvalidInputError)):
                self.writer.remove(classes=classes, where=where)
        else:
            assert self.writer.remove(classes=classes, where=where).tolist() == ids
            self.rows = {one: row for one, row in self.rows.items() if one not in ids}

    @precondition(lambda self: self.rows)
    @rule(count=SIZES)
    def relabel(self, count):
        ids, references = self.some(count)
        labels = self.rng.choice(CLASSES, len(ids)).tolist()
        self.writer.relabel(references, labels)
        for one, label in zip(ids, labels, strict=True):
            self.rows[one]["label"] = label

    @precondition(lambda self: self.rows)
    @rule(new=st.lists(st.sampled_from(CLASSES), min_size=1, max_size=2))
    def rename(self, new):
        mapping = {self.rows[one]["label"]: label for one, label in zip(self.some(2)[0], new, strict=False)}
        self.writer.rename(mapping)
        for row in self.rows.values():
            row["label"] = mapping.get(row["label"], row["label"])

    @rule(count=SIZES)
    def edit_beside_the_writer(self, count):
        images, labels, more = self.new_rows("few", count, named=False)
        with Index.edit(self.folder) as index:
            index.remove(index.add(images, labels, **more)[0])
        del self.rows[self.next_id - count]

    @rule(count=SIZES)
    def change_in_memory_and_save(self, count):
        self.writer.close()
        index = pickle.loads(pickle.dumps(self.reader))
        images, labels, more = self.new_rows("mixed", count, named=True)
        index.add(images, labels, **more)
        self.check(index, None, {}, 3)
        index.save(self.folder)

    @rule()
    def compact(self):
        self.writer.compact()

    @rule(mmap=st.booleans(), from_a_copy=st.booleans())
    def reopen(self, mmap, from_a_copy):
        self.writer.close()
        self.reader.close()
        if from_a_copy:
            self.folder = Path(shutil.copytree(self.folder, self.root / str(int(self.folder.name) + 1)))
        self.writer, self.reader = (Index.open(self.folder, writable=one, mmap=mmap) for one in (True, False))
        assert stored_info(self.folder).count == len(self.rows)

    @rule(classes=CLASS_FILTERS, where=ATTRIBUTE_FILTERS, k=SIZES)
    def filter(self, classes, where, k):
        for index in (self.writer, self.reader):
            self.check(index, classes, where, k)

    @invariant()
    def both_agree_with_the_list(self):
        for index in (self.writer, self.reader):
            assert index.ids.tolist() == list(self.rows)
            self.check(index, None, {}, 7)

    def check(self, index, classes, where, k):
        ids = np.array([one for one, row in self.rows.items() if passes(row, classes, where)])
        queries = np.concatenate([ROWS[values](self.rng, 2) for values in ROWS])
        k = min(k, max(1, len(self.rows)))
        if not len(ids):
            with pytest.raises(InvalidInputError, match=r"empty|No reference matches"):
                index.classify(queries, k, classes=classes, where=where)
            return
        images = np.array([self.rows[one]["image"] for one in ids])
        order, distances = oracle.nearest(images, queries, k, self.metric)
        votes = index.classify(queries, k, classes=classes, where=where, balance=True)
        found = votes.neighbors
        np.testing.assert_array_equal(found.ids, ids[order])
        np.testing.assert_allclose(found.distances, distances, rtol=1e-12)
        np.testing.assert_array_equal(index.vectors_of(ids), images)
        for key, got in {"label": found.labels, "name": found.names, **found.attributes}.items():
            assert got.tolist() == [[self.rows[one][key] for one in near] for near in found.ids.tolist()]
        present, sizes = np.unique([self.rows[one]["label"] for one in ids], return_counts=True)
        scores = (found.labels[:, :, None] == present).sum(axis=1) / sizes
        np.testing.assert_array_equal(votes.classes, present)
        np.testing.assert_allclose(votes.probabilities, scores / scores.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", ["auto", "flat", "ivf", "sieve"])
def test_every_change_filter_compaction_and_reopening_equals_brute_force(kind, shards, monkeypatch):
    # Small enough for tails, merges and checkpoints to come about by themselves, in the background.
    monkeypatch.setattr(compaction, "_TAIL_BYTES", 60)
    monkeypatch.setattr(compaction, "_LEAST_BYTES", 100)
    monkeypatch.setattr(durable, "_LOG_CHANGES", 5)
    monkeypatch.setattr(memory, "_PAUSE_SECONDS", 0.001)
    machine = type("Machine", (Model,), {"kind": kind, "shards": shards})
    run_state_machine_as_test(machine, settings=settings(max_examples=4, stateful_step_count=25))
