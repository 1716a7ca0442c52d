"""PyTorch: tensors in Laneway's own memory, and syncing a model's weights. No other module imports torch.

with Publisher(me, model) as publisher:
    publisher.publish(step)

with Subscriber(me, model, source="trainer") as subscriber:
    version = subscriber.pull(timeout=60)
"""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import torch

from . import Buffer, DeviceBuffer, Member
from ._weights import publisher, subscriber
from ._weights.version import Layout

__all__ = ["Publisher", "Subscriber", "empty"]


def empty(me: Member, *size: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like torch.empty, in the member's pool, so that lanes reach it with no copy. Its storage holds only itself."""
    shape = torch.empty(*size, device="meta").shape
    dtype = dtype or torch.get_default_dtype()
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(me.alloc(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _view(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU. It is many times quicker to slice, and to hand to the library."""
    array: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.tensor = tensor
    return memoryview(array).cast("B") if tensor.nbytes else memoryview(bytearray())


class _Model:
    """A module or a state dict, which is looked at anew for each version."""

    def __init__(self, me: Member, model: "torch.nn.Module | Mapping[str, torch.Tensor]") -> None:
        if not isinstance(model, torch.nn.Module | Mapping):
            raise TypeError(f"the model must be a torch.nn.Module or a state dict, not {type(model).__name__}")
        self._me = me
        self._model = model
        self._tensors: dict[str, torch.Tensor] = {}
        self._registered: dict[object, DeviceBuffer] = {}
        self.refresh()

    def refresh(self) -> "_Model":
        state = self._model if isinstance(self._model, Mapping) else self._model.state_dict()
        for name, tensor in state.items():
            if (
                type(tensor) not in (torch.Tensor, torch.nn.Parameter)
                or tensor.layout != torch.strided
                or tensor.is_quantized
                or tensor.is_conj()
                or tensor.is_neg()
            ):
                raise TypeError(f"{name!r} is a {type(tensor).__name__} that is no plain, dense tensor")
            if tensor.device.type not in ("cpu", "cuda"):
                raise TypeError(f"{name!r} is on the device {tensor.device}, and only the CPU and CUDA can be used")
        self._tensors = {name: tensor.detach() for name, tensor in state.items()}
        places = set(map(self.place, self._tensors))
        self._registered = {place: buffer for place, buffer in self._registered.items() if place in places}
        return self

    def layouts(self) -> dict[str, Layout]:
        return {name: Layout(str(it.dtype), list(it.shape), it.nbytes) for name, it in self._tensors.items()}

    def place(self, name: str) -> object:
        tensor = self._tensors[name]
        return tensor.data_ptr(), tensor.nbytes, tensor.stride()

    def memory(self, name: str) -> Any:
        tensor = self._tensors[name]
        if not tensor.is_contiguous():
            raise ValueError(
                f"{name!r} is not contiguous, so it needs a copy: publish a snapshot, or pull with atomic=True"
            )
        if not tensor.is_cuda:
            return _view(tensor)
        if (place := self.place(name)) not in self._registered:
            self._registered[place] = self._me.register(tensor, staging=True)
        return self._registered[place]

    def save(self, name: str, into: Buffer) -> None:
        torch.frombuffer(into, dtype=torch.uint8).copy_(_bytes(self._tensors[name].contiguous()))

    def load(self, name: str, source: Buffer) -> None:
        tensor = self._tensors[name]
        place = tensor if tensor.is_contiguous() else torch.empty(tensor.shape, dtype=tensor.dtype)
        _bytes(place).copy_(torch.frombuffer(source, dtype=torch.uint8))
        if place is not tensor:
            tensor.copy_(place)

    def copy(self, name: str, source: str) -> None:
        self._tensors[name].copy_(self._tensors[source])

    def synchronize(self) -> None:
        for device in {tensor.device for tensor in self._tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)


class Publisher(publisher.Publisher):
    """Offers versions of a module or a state dict to subscribers. Tied weights go once.

    name: tells several models of one transport apart.
    """

    def __init__(self, me: Member, model: "torch.nn.Module | Mapping[str, torch.Tensor]", *, name: str = "") -> None:
        super().__init__(me, _Model(me, model).refresh, name)


class Subscriber(subscriber.Subscriber):
    """Fills a module or a state dict with the versions that the member `rank` of the role `source` publishes.

    It relays them to the subscribers that it is connected to, so the model's weights must be left as they were pulled.
    atomic: spends one more copy of the model, so that a pull that fails leaves the old version whole.
    name: that of the Publisher.
    """

    def __init__(
        self,
        me: Member,
        model: "torch.nn.Module | Mapping[str, torch.Tensor]",
        source: str,
        *,
        rank: int = 0,
        atomic: bool = False,
        name: str = "",
    ) -> None:
        super().__init__(me, _Model(me, model).refresh, name, (source, rank), atomic=atomic)
