"""`Index`: labelled references, and the calls that search, vote on, change and store them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from nearvote.contract import Array, ConflictError, IndexInfo, Neighbors, Queries, SearchOptions, VoteOptions, Votes
from nearvote.images import Recipe
from nearvote.index import changes
from nearvote.index.building import build_contents, plan_build, without_learning
from nearvote.index.contents import Contents
from nearvote.index.options import BuildOptions, DefaultOptions, Settings, given
from nearvote.index.shards import Engine
from nearvote.index.storage.folder import check_destination, writing
from nearvote.index.storage.layout import editable_shards, local_shards, open_contents, save_contents, stored_size
from nearvote.index.storage.manifest import Location, Manifest, as_folder, read_manifest, size_of
from nearvote.runtime import thread_count
from nearvote.search import Space
from nearvote.search.space import check_values


class Index:
    """A k-nearest-neighbour classifier. Make one with `build` or `open`. Any number of threads may share it."""

    def __init__(self, contents: Contents, threads: int) -> None:
        self._contents = contents
        self.threads = threads
        self._changing = threading.RLock()
        self._versions: dict[Path, str] = {}  # what each folder held when this index last read or wrote it
        self._size = ("", 0)  # a version and its bytes: measuring can copy a FAISS index

    def __getstate__(self) -> tuple[object, ...]:
        return self._contents, self.threads, dict(self._versions), self._size

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._contents, self.threads, self._versions, self._size = state
        self._changing = threading.RLock()

    # Building and storing

    @classmethod
    def build(
        cls,
        images: Queries,
        labels: Any = None,
        *,
        names: Any = None,
        threads: int | None = None,
        **options: Unpack[BuildOptions],
    ) -> Self:
        """Index a `Dataset`, or images or vectors, each with an integer or string label and, optionally, a name."""
        threads = thread_count(threads)
        return cls(build_contents(plan_build(images, labels, names, options), threads), threads)

    @classmethod
    def open(cls, path: Location, *, threads: int | None = None, mmap: bool = False) -> Self:
        """Read and verify a stored index. `mmap` leaves the references on disk, for an index larger than memory."""
        folder, threads = as_folder(path), thread_count(threads)
        return cls.open_with(folder, partial(local_shards, folder, mmap, threads), threads)

    @classmethod
    def open_with(cls, folder: Path, open_shards: Callable[[Manifest, Space], Engine], threads: int) -> Self:
        """Open what the shards share, and leave the shards themselves to `open_shards`. For nearvote's own use."""
        contents, manifest = open_contents(folder, open_shards)
        index = cls(contents, threads)
        index._stored(folder, manifest)
        return index

    def _stored(self, folder: Path, manifest: Manifest) -> None:
        self._versions[folder.resolve()] = manifest["version"]
        self._size = (manifest["version"], size_of(manifest))

    @classmethod
    @contextmanager
    def edit(cls, path: Location, *, threads: int | None = None) -> Iterator[Self]:
        """Open a stored index, and save it if the block changes it and ends well. Other writers wait meanwhile."""
        folder, threads = as_folder(path), thread_count(threads)
        read_manifest(folder)  # a wrong path must not gain a folder and a lock file
        with writing(folder):
            index = cls.open_with(folder, partial(editable_shards, folder, threads), threads)
            opened = index.version
            yield index
            if index.version != opened:
                index.save(folder)

    def save(self, path: Location, *, force: bool = False) -> None:
        """Store the index in a folder, whole or not at all.

        Without `force` it replaces only the version that this index itself was opened from, or last saved there.
        """
        folder = as_folder(path)
        check_destination(folder, force=True)
        with writing(folder) as writer, self._changing:
            check_destination(folder, force, self._versions.get(folder.resolve()))
            self._stored(folder, save_contents(self._folded(), writer, self.threads))

    def _folded(self) -> Contents:
        with self._changing:
            self._contents = changes.folded(self._contents, self.threads)
            return self._contents

    # Answering

    def search(self, queries: Queries, k: int | None = None, **options: Unpack[SearchOptions]) -> Neighbors:
        """Find each query's k nearest references."""
        contents, threads = self._contents, self.threads
        if options and not options.keys() <= SearchOptions.__optional_keys__:
            given(options, list(SearchOptions.__annotations__))
        settings = contents.resolve(k, options)
        return contents.describe(contents.find(contents.pipeline.vectors(queries, threads), settings, threads))[0]

    def classify(self, queries: Queries, k: int | None = None, **options: Unpack[VoteOptions]) -> Votes:
        """Label each query by the vote of its k nearest references."""
        contents, threads = self._contents, self.threads
        settings = contents.resolve(k, options)
        found = contents.find(contents.pipeline.vectors(queries, threads), settings, threads)
        neighbors, positions = contents.describe(found)
        return contents.vote(neighbors, positions, settings, threads)

    def info(self) -> IndexInfo:
        """Describe the index."""
        contents, size = self._contents, self._size
        if size[0] != contents.version:
            contents = self._folded()
            self._size = size = (contents.version, stored_size(contents, self.threads))
        return contents.info(size[1])

    # The steps of an answer, for callers that merge requests or reuse a search

    def resolve(self, k: int | None = None, **options: Unpack[VoteOptions]) -> Settings:
        """The stored defaults with one request's overrides, checked."""
        return self._contents.resolve(k, options)

    def prepare(self, queries: Queries) -> Array:
        """The (n, d) vectors of these queries. Whatever is wrong with them is raised here, not by the search."""
        contents = self._contents
        vectors = contents.pipeline.vectors(queries, self.threads)
        if contents.learned:
            check_values(vectors)
        elif vectors.dtype.char != "B":
            contents.space.values(vectors)  # refuses NaN, infinity and huge values
        return vectors

    def search_vectors(self, vectors: Array, settings: Settings) -> Neighbors:
        """Find the neighbours of vectors that `prepare` returned."""
        contents = self._contents
        return contents.describe(contents.find(vectors, settings, self.threads))[0]

    def search_references(self, ids: Any, settings: Settings) -> Neighbors:
        """Find the neighbours of stored references, each left out of its own result."""
        contents = self._contents
        return contents.describe(contents.find_others(contents.catalog.live(ids).ravel(), settings, self.threads))[0]

    def vote(self, neighbors: Neighbors, settings: Settings) -> Votes:
        """Let the first `settings.k` of each query's neighbours vote."""
        contents = self._contents
        if neighbors.version != contents.version:
            raise ConflictError("These neighbours come from another version of the index. Search again.")
        return contents.vote(neighbors, contents.catalog.positions.take(neighbors.ids), settings, self.threads)

    # Changing

    def add(self, images: Queries, labels: Any = None, *, names: Any = None) -> Array:
        """Add references, of old or new classes, and return their ids.

        A reference that the index already holds under the same name keeps its id, and is not added again.
        """
        with self._changing:
            self._contents, ids = changes.add(self._contents, images, labels, names, self.threads)
        return ids

    def remove(self, references: Any) -> Array:
        """Remove references by id (integers) or by name (strings), all of them or none, and return their ids."""
        with self._changing:
            self._contents, ids = changes.remove(self._contents, references, self.threads)
        return ids

    def set(self, **defaults: Unpack[DefaultOptions]) -> None:
        """Change the stored defaults. `reject=0` or an infinite `max_distance` makes every vote known again."""
        with self._changing:
            self._contents = changes.set_defaults(self._contents, defaults, self.threads)

    # The references

    def __len__(self) -> int:
        return self._contents.catalog.count

    def __repr__(self) -> str:
        contents = self._contents
        return (
            f"<Index of {len(self):,} references of shape {contents.pipeline.form.shape} "
            f"in {len(self.classes):,} classes, {contents.metric}, {contents.searcher.kind}>"
        )

    @property
    def version(self) -> str:
        """Changes whenever the index does."""
        return self._contents.version

    @property
    def classes(self) -> Array:
        """The distinct labels, sorted."""
        return self._contents.catalog.classes

    @property
    def ids(self) -> Array:
        """Every reference's id, ascending."""
        return self._contents.catalog.ids()

    @property
    def recipe(self) -> Recipe | None:
        """How pictures are decoded for this index. None if it takes none."""
        return self._contents.pipeline.recipe

    def labels_of(self, ids: Any) -> Array:
        """These references' labels, in the shape of `ids`."""
        catalog = self._contents.catalog
        return catalog.classes.take(catalog.positions.take(catalog.live(ids)))

    def names_of(self, ids: Any) -> Array | None:
        """These references' names, in the shape of `ids`. None if no reference has a name."""
        catalog = self._contents.catalog
        return None if catalog.names is None else catalog.names.take(catalog.live(ids))

    def vectors_of(self, ids: Any) -> Array:
        """These references' features before any learned metric or normalisation, (*ids.shape, d)."""
        contents = self._contents
        live = contents.catalog.live(ids)
        vectors = contents.features_of(live.ravel())
        return vectors.reshape(*live.shape, vectors.shape[1])

    def images_of(self, ids: Any) -> Array | None:
        """These references' pixels, on the scale that they were given in. None if the index keeps no pixels."""
        pipeline = self._contents.pipeline
        if not pipeline.keeps_pixels or len(pipeline.form.shape) == 1:
            return None
        return self.vectors_of(ids).reshape(*np.shape(ids), *pipeline.form.shape)

    def unlearned(self) -> "Index":
        """An index of the same references that compares their features as they are. Itself, if it learned nothing."""
        return Index(without_learning(self._contents, self.threads), self.threads) if self._contents.learned else self

    # Serving

    def warm(self) -> None:
        """Load the kernels, any encoder and the calibration now, so that the first query does not wait for them."""
        contents = self._contents
        contents.searcher.warm()
        blank = contents.pipeline.blank(self.threads)
        settings = replace(contents.defaults, k=1)
        neighbors = contents.describe(contents.find(blank, settings, self.threads))
        contents.vote(*neighbors, settings, self.threads).breakdown.chances()

    def healthy(self) -> bool:
        """Whether every shard can answer. In one process they always can."""
        return True

    def close(self) -> None:
        """Release what the index holds outside this process. In one process there is nothing."""
