"""`Index`: labelled references, and the calls that search, vote on, change and store them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from nearvote import store
from nearvote.contract import (
    Array,
    ConflictError,
    IndexInfo,
    Neighbors,
    Queries,
    SearchOptions,
    VoteOptions,
    Votes,
    Where,
)
from nearvote.contract.labels import as_request_id
from nearvote.images import Recipe
from nearvote.index import changes
from nearvote.index.answering import Request, info_of
from nearvote.index.building import build_snapshot, plan_build, without_learning
from nearvote.index.options import BuildOptions, DefaultOptions, Settings, given
from nearvote.index.references import live
from nearvote.index.state import keeps_pictures
from nearvote.index.stored import check_destination
from nearvote.index.upkeep import UPKEEP
from nearvote.runtime import thread_count
from nearvote.store import NAMES, FolderStore, Loader, Location, Plan, Snapshot, Store, as_folder

_SEARCH_OPTIONS, _VOTE_OPTIONS = SearchOptions.__optional_keys__, VoteOptions.__optional_keys__


class Index:
    """A k-nearest-neighbour classifier. Make one with `build` or `open`. Any number of threads may share it."""

    def __init__(self, held: Snapshot | Store, threads: int) -> None:
        self._store = held if isinstance(held, Store) else Store(held, UPKEEP, threads)
        self.threads = threads
        self._detaching = threading.Lock()
        self._versions: dict[Path, str] = {}  # what each folder held when this index last read or wrote it

    def __getstate__(self) -> tuple[object, ...]:
        snapshot = self._store.current()
        return snapshot, self.threads, self._known_versions(snapshot)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Index.__init__(self, *state[:2])
        self._versions = state[2]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Building and storing

    @classmethod
    def build(
        cls,
        images: Queries,
        labels: Any = None,
        *,
        names: Any = None,
        attributes: Mapping[str, Any] | None = None,
        threads: int | None = None,
        **options: Unpack[BuildOptions],
    ) -> Self:
        """Index a `Dataset`, or images or vectors, each with an integer or string label. There may be none yet."""
        threads = thread_count(threads)
        return cls(build_snapshot(plan_build(images, labels, names, attributes, options), threads), threads)

    @classmethod
    def open(cls, path: Location, *, writable: bool = False, threads: int | None = None, mmap: bool = False) -> Self:
        """Read and verify a stored index, which then follows the changes that others make to its folder.

        If it is `writable`, each change is on disk when its call returns. `mmap` leaves the references on disk, for
        an index larger than memory.
        """
        loader = Loader(as_folder(path).absolute(), thread_count(threads), "map" if mmap else "read")
        return cls(FolderStore(loader, UPKEEP, writable=writable), loader.threads)

    @classmethod
    @contextmanager
    def edit(cls, path: Location, *, threads: int | None = None) -> Iterator[Self]:
        """Open a stored index, and keep all of a block's changes if it ends well. Other writers wait meanwhile."""
        loader = Loader(as_folder(path).absolute(), thread_count(threads), "lazy")
        store.OpenManifest(as_folder(path))  # a wrong path must not gain a folder and a lock file
        with store.writing(loader.folder):
            folder = FolderStore(loader, UPKEEP, writable=True)
            with folder.drafting() as draft:
                index = cls(draft, loader.threads)
                index._versions = {loader.folder.resolve(): draft.snapshot.version}
                yield index
        if draft.wants_compaction:
            folder.compact()
        folder.close()
        index._store = Store(folder.snapshot, UPKEEP, loader.threads)
        index._versions[loader.folder.resolve()] = folder.snapshot.version

    def save(self, path: Location, *, force: bool = False) -> None:
        """Store the index in a folder, whole or not at all, and without anything that was removed.

        Without `force` it replaces only the version that this index itself was opened from, or last saved there.
        """
        folder, held = as_folder(path), self._store
        if isinstance(held, FolderStore) and held.is_writable and held.folder.resolve() == folder.resolve():
            held.compact()
            return
        snapshot = held.current()
        expected = self._known_versions(snapshot).get(folder.resolve())
        check_destination(folder, force) if expected is None else store.check_destination(folder, force=True)
        own = held if type(held) is Store else Store(snapshot, UPKEEP, self.threads)
        own.compact()
        snapshot = UPKEEP.completed(own.snapshot, self.threads)
        store.save(snapshot, folder, self.threads, force, expected)
        self._versions[folder.resolve()] = snapshot.version

    def compact(self) -> None:
        """Merge all that was added into the shards, and drop all that was removed, from a writable folder too."""
        self._writer().compact()

    def close(self) -> None:
        """Wait for a compaction that is under way, and leave a writable folder quick to open."""
        self._store.close()

    def _known_versions(self, snapshot: Snapshot) -> dict[Path, str]:
        held = self._store
        return self._versions | ({held.real_folder: snapshot.version} if isinstance(held, FolderStore) else {})

    # Answering

    def search(self, queries: Queries, k: int | None = None, **options: Unpack[SearchOptions]) -> Neighbors:
        """Find each query's k nearest references."""
        if options and not options.keys() <= _SEARCH_OPTIONS:
            given(options, list(SearchOptions.__annotations__))
        snapshot, threads = self._store.current(), self.threads
        return Request.of(snapshot, k, options).search(snapshot.pipeline.vectors(queries, threads), threads)

    def classify(self, queries: Queries, k: int | None = None, **options: Unpack[VoteOptions]) -> Votes:
        """Label each query by the vote of its k nearest references."""
        if options and not options.keys() <= _VOTE_OPTIONS:
            given(options, list(VoteOptions.__annotations__))
        snapshot, threads = self._store.current(), self.threads
        return Request.of(snapshot, k, options).classify(snapshot.pipeline.vectors(queries, threads), threads)

    def info(self) -> IndexInfo:
        """Describe the index."""
        snapshot = self._store.current()
        # A new index counts the evidence for its confidence, as its folder will.
        return info_of(snapshot if snapshot.manifest else UPKEEP.completed(snapshot, self.threads))

    # Changing. A change whose `request_id` the index has seen lately is not made again, and gives its first result.

    def add(
        self,
        images: Queries,
        labels: Any = None,
        *,
        names: Any = None,
        attributes: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Array:
        """Add references, of old or new classes, and return their ids.

        A reference that the index already holds under the same name keeps its id, and is not added again.
        """
        return self._change(
            self.plan("add", images=images, labels=labels, names=names, attributes=attributes), request_id
        )

    def remove(
        self, references: Any = None, *, classes: Any = None, where: Where | None = None, request_id: str | None = None
    ) -> Array:
        """Remove references by id (integers), by name (strings) or by a filter, all or none, and return their ids."""
        return self._change(self.plan("remove", references=references, classes=classes, where=where), request_id)

    def relabel(self, references: Any, labels: Any, *, request_id: str | None = None) -> Array:
        """Give references, by id or name, one label or each its own, and return their ids."""
        return self._change(self.plan("relabel", references=references, labels=labels), request_id)

    def rename(self, mapping: Mapping[Any, Any], *, request_id: str | None = None) -> None:
        """Rename classes. One that gets the name of another is merged with it."""
        self._change(self.plan("rename", mapping=mapping), request_id)

    def set(self, *, request_id: str | None = None, **defaults: Unpack[DefaultOptions]) -> None:
        """Change the stored defaults. `reject=0` or an infinite `max_distance` makes every vote known again."""
        self._change(self.plan("set", **defaults), request_id)

    def _change(self, plan: Plan, request_id: str | None) -> Array:
        return self._writer().change(plan, as_request_id(request_id))

    def _writer(self) -> Store:
        """The store to change. An index that only follows its folder stops that, and goes on in memory."""
        if isinstance(self._store, FolderStore) and not self._store.is_writable:
            with self._detaching:
                if isinstance(self._store, FolderStore):
                    snapshot = self._store.snapshot
                    self._versions = self._known_versions(snapshot)
                    self._store = Store(snapshot, UPKEEP, self.threads)
        return self._store

    # The references

    def __len__(self) -> int:
        return self._store.current().count

    def __repr__(self) -> str:
        snapshot = self._store.current()
        return (
            f"<Index of {snapshot.count:,} references of shape {snapshot.pipeline.form.shape} "
            f"in {len(snapshot.labels.sizes):,} classes, {snapshot.geometry.space.metric}, {snapshot.kind}>"
        )

    @property
    def version(self) -> str:
        """Changes whenever the index does."""
        return self._store.current().version

    @property
    def classes(self) -> Array:
        """The distinct labels, sorted."""
        return self._store.current().labels.classes.labels

    @property
    def ids(self) -> Array:
        """Every reference's id, ascending."""
        return self._store.current().everything.ids()

    @property
    def recipe(self) -> Recipe | None:
        """How pictures are decoded for this index. None if it takes none."""
        return self._store.current().pipeline.recipe

    def labels_of(self, ids: Any) -> Array:
        """These references' labels, in the shape of `ids`."""
        snapshot = self._store.current()
        return snapshot.labels.classes.labels.take(snapshot.labels.positions(live(snapshot, ids)))

    def names_of(self, ids: Any) -> Array | None:
        """These references' names, in the shape of `ids`. None if no reference has a name."""
        snapshot = self._store.current()
        return snapshot.values(NAMES).take(live(snapshot, ids)) if NAMES in snapshot.fields else None

    def attributes_of(self, ids: Any) -> dict[str, Array]:
        """Each attribute's values for these references, in the shape of `ids`, with None where one is absent."""
        snapshot = self._store.current()
        ids = live(snapshot, ids)
        return {name: snapshot.values(name).take(ids) for name in snapshot.attributes}

    def vectors_of(self, ids: Any) -> Array:
        """These references' features before any learned metric or normalisation, (*ids.shape, d)."""
        snapshot = self._store.current()
        ids = live(snapshot, ids)
        vectors = snapshot.features(ids.ravel())
        return vectors.reshape(*ids.shape, vectors.shape[1])

    def images_of(self, ids: Any) -> Array | None:
        """These references' pixels, on the scale that they were given in. None if the index keeps no pixels."""
        pipeline = self._store.current().pipeline
        if not pipeline.keeps_pixels or len(pipeline.form.shape) < 2:
            return None
        return self.vectors_of(ids).reshape(*np.shape(ids), *pipeline.form.shape)

    def pictures_of(self, ids: Any) -> list[bytes] | None:
        """These references' picture files. None if the index was not built with `keep_pictures`."""
        snapshot = self._store.current()
        ids = live(snapshot, ids).ravel().tolist()
        return [snapshot.picture(reference) or b"" for reference in ids] if keeps_pictures(snapshot) else None

    def pinned(self) -> Self:
        """The index as it is now. Later changes, to this one or to its folder, don't reach it."""
        pinned = object.__new__(type(self))
        pinned.__setstate__(self.__getstate__())
        return pinned

    # For nearvote's own use: the steps of an answer, and serving

    def resolve(self, k: int | None = None, **options: Unpack[VoteOptions]) -> Settings:
        """The stored defaults with one request's overrides, checked."""
        return Request.of(self._store.current(), k, options).settings

    def prepare(self, queries: Queries) -> Array:
        """The (n, d) vectors of these queries. Whatever is wrong with them is raised here, not by the search."""
        snapshot = self._store.current()
        vectors = snapshot.pipeline.vectors(queries, self.threads)
        snapshot.geometry.check(vectors)
        return vectors

    def search_vectors(self, vectors: Array, settings: Settings) -> Neighbors:
        """Find the neighbours of vectors that `prepare` returned."""
        return Request.checked(self._store.current(), settings).search(vectors, self.threads)

    def classify_vectors(self, vectors: Array, settings: Settings) -> Votes:
        """Let them vote too."""
        return Request.checked(self._store.current(), settings).classify(vectors, self.threads)

    def search_references(self, ids: Any, settings: Settings) -> Neighbors:
        """Find the neighbours of stored references, each left out of its own result."""
        request = Request.checked(self._store.current(), settings)
        found = request.find_others(live(request.snapshot, ids).ravel(), self.threads)
        return request.describe(found, request.positions(found.ids))

    def vote(self, neighbors: Neighbors, settings: Settings) -> Votes:
        """Let the first `settings.k` of each query's neighbours vote."""
        request = Request.checked(self._store.current(), settings)
        if neighbors.version != request.snapshot.version:
            raise ConflictError("These neighbours come from another version of the index. Search again.")
        return request.vote(neighbors, request.positions(neighbors.ids), self.threads)

    def unlearned(self) -> "Index":
        """The references as they are now, compared by their features as they are."""
        snapshot = self._store.current()
        return Index(without_learning(snapshot, self.threads) if snapshot.geometry.learned else snapshot, self.threads)

    def warm(self) -> None:
        """Load the kernels, any encoder and the calibration now, so that the first query does not wait for them."""
        snapshot = self._store.current()
        for segment, _ in snapshot.everything.masks:
            if not segment.remote:
                segment.engine().warm()
        snapshot.warm()
        if snapshot.count:
            request = Request.of(snapshot, None, {})
            request.classify(snapshot.pipeline.blank(self.threads), self.threads).breakdown.chances()

    def plan(self, method: str, /, **arguments: Any) -> Plan:
        """All of a change that needs no turn to write, such as decoding and encoding. `commit` does the rest."""
        return changes.plan(method, arguments, self._writer().current(), self.threads)

    def commit(self, plans: Sequence[tuple[Plan, str | None]]) -> "list[Future[Array]]":
        """Make planned changes, each with its checked request id, with one flush. Each has its own outcome."""
        return self._writer().change_each(plans)

    def ids_named(self, names: list[str]) -> dict[str, list[int]]:
        """The ids of the references with each of these names that any has."""
        return self._store.current().named(names)

    def is_behind(self) -> bool:
        """Whether the next call has changes to read from the folder."""
        return isinstance(self._store, FolderStore) and self._store.is_behind()

    def is_pinned_by(self, pinned: "Index") -> bool:
        """Whether `pinned()` would give the same as it did then, leaving aside what is new in the folder."""
        return self._store.snapshot is pinned._store.snapshot

    def is_local(self) -> bool:
        """Whether every shard is in this process."""
        return not any(member.segment.remote for member in self._store.snapshot.members)

    def refresh(self) -> None:
        """Read those changes now, and raise if that fails. Any other call would go on with what it has."""
        if isinstance(self._store, FolderStore):
            self._store.refresh()

    def is_replaced(self) -> bool:
        """Whether the folder now holds another index, which this one does not follow."""
        return isinstance(self._store, FolderStore) and self._store.is_replaced()

    def healthy(self) -> bool:
        """Whether every shard can answer. In one process they always can."""
        return all(member.segment.remote.healthy() for member in self._store.snapshot.members if member.segment.remote)
