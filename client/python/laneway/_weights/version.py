"""What a version is made of, and how a model's tensors are matched with it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .. import Buffer


class Layout(NamedTuple):
    dtype: str
    shape: list[int]
    size: int
    """In bytes."""


class Version(NamedTuple):
    key: str
    """It tells two versions with the same label apart."""
    source: str
    """Its publisher's role and rank. Subscribers of one role may follow different ones, with shards of one shape."""
    published_at: int
    label: Any
    tensors: list[tuple[list[str], Layout]]
    """In order. Tied weights are one tensor with several names."""

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Version":
        key, source, published_at, label, tensors = fields
        return cls(key, source, published_at, label, [(names, Layout(*layout)) for names, layout in tensors])

    @property
    def size(self) -> int:
        return sum(layout.size for _, layout in self.tensors)


class Tensors(Protocol):
    """A model's tensors as they are now, by name."""

    def layouts(self) -> Mapping[str, Layout]: ...

    def place(self, name: str) -> object:
        """Equal for two names of the same memory."""

    def memory(self, name: str) -> Any:
        """Its bytes, as something that Member.read takes and that can be sliced by bytes."""

    def save(self, name: str, into: Buffer) -> None: ...

    def load(self, name: str, source: Buffer) -> None: ...

    def copy(self, name: str, source: str) -> None: ...

    def synchronize(self) -> None:
        """Waits for the work that uses them."""


def describe(tensors: Tensors) -> list[tuple[list[str], Layout]]:
    by_place: dict[object, tuple[list[str], Layout]] = {}
    for name, layout in tensors.layouts().items():
        place = (tensors.place(name), layout.dtype, *layout.shape) if layout.size else name
        by_place.setdefault(place, ([], layout))[0].append(name)
    return list(by_place.values())


def check(version: Version, tensors: Tensors) -> list[tuple[str, str]]:
    """Refuses a model that does not fit. Gives each name that is tied only at the source, and the name to copy."""
    ours = tensors.layouts()
    theirs = {name: (names[0], layout) for names, layout in version.tensors for name in names}
    if missing := [name for name in theirs if name not in ours]:
        raise ValueError(f"the published model has {_some(missing)}, and this one does not")
    if extra := [name for name in ours if name not in theirs]:
        raise ValueError(f"this model has {_some(extra)}, and the published one does not")
    for name, (_, layout) in theirs.items():
        if ours[name] != layout:
            here = f"{ours[name].dtype} {tuple(ours[name].shape)}"
            raise ValueError(
                f"{name!r} is {here} here, and {layout.dtype} {tuple(layout.shape)} in the published model"
            )
    copies = []
    for names, _ in describe(tensors):
        first = theirs[names[0]][0]
        if untied := [name for name in names if theirs[name][0] != first]:
            raise ValueError(
                f"{names[0]!r} and {untied[0]!r} are tied here, and are two tensors in the published model"
            )
        if first not in names:
            copies.append((names[0], first))
    return copies


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
