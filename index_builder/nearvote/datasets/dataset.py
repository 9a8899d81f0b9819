"""One split of a data set. Its pictures are decoded only when their pixels are wanted."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from nearvote.contract import Array, Form, Queries, in_order, needs_form
from nearvote.images import Decoded, Pictures


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled images. `Index.build`, `add` and `classify` take one as it is, and stream its pictures."""

    content: Array | Pictures
    labels: Array
    """(n,) int64 or str."""
    names: Array | None = None
    """(n,) objects of type str, all different: paths, or the source's own names. None if it has none."""
    columns: tuple[str, ...] = ()
    """The header of each coordinate, for vectors from a table's named columns."""
    _: KW_ONLY
    attributes: Mapping[str, Array] = field(default_factory=dict)
    """(n,) integers or strings by name. In an array of objects, None is a value that is absent."""
    groups: Array | None = None
    """(n,) values. Images with the same one stay in one fold."""
    choices: Mapping[str, Any] = field(default_factory=dict)
    """The options that decided how the source was read. An index stores them, to read later sources alike."""
    validation: "Callable[[], Dataset] | None" = None
    """Loads the source's `val` split, for a training split that has one."""
    from_text: bool = False
    """The labels were written as text, so an integer among them may be the name of a class."""
    threads: int | None = None

    @cached_property
    def images(self) -> Array:
        """Vectors (n, d), grey images (n, height, width) or colour images (n, height, width, channels)."""
        return Decoded.of(self.content, self.threads) if isinstance(self.content, Pictures) else self.content

    @property
    def current(self) -> Array | Pictures:
        """`images` if they have been read, since the caller may have written to them, and else the content."""
        return self.images if "images" in vars(self) else self.content

    @property
    def needs_form(self) -> bool:
        """Whether its batch depends on the index."""
        return bool(self.columns) or needs_form(self.current)

    def batch_for(self, form: Form | None) -> Queries:
        """The images as queries for an index of that form."""
        images = self.current
        if isinstance(images, Pictures):
            return list(images)
        if isinstance(images, Decoded):
            return images.batch_for(form)
        return in_order(images, self.columns, form.columns) if form else images

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Array) -> Self:
        """The data set of these rows: a slice, positions or a mask."""
        part = replace(
            self,
            content=self.content[rows],
            labels=self.labels[rows],
            names=None if self.names is None else self.names[rows],
            attributes={name: values[rows] for name, values in self.attributes.items()},
            groups=None if self.groups is None else self.groups[rows],
        )
        if "images" in vars(self):
            vars(part)["images"] = self.images[rows]
        return part
