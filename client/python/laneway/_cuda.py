"""GPU memory as a dma-buf, and a GPU's place on the bus, through the CUDA driver's library.

The library is loaded at its first use, so the package needs no CUDA to install or to import.
"""

import contextlib
import ctypes
import functools
import io
import math
import mmap
from collections.abc import Iterator, Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from ._errors import Unsupported

# From cuda.h.
_POINTER_MEMORY_TYPE = 2
_POINTER_SYNC_MEMOPS = 6
_POINTER_IS_MANAGED = 8
_POINTER_DEVICE_ORDINAL = 9
_MEMORY_TYPE_DEVICE = 2
_DEVICE_DMA_BUF_SUPPORTED = 124
_RANGE_HANDLE_DMA_BUF_FD = 1

_COPY_INSTEAD = "or copy the data to a buffer from alloc()"


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise Unsupported(f"there is no GPU here: cannot load the CUDA driver ({error})") from None
        self.call("cuInit", c_uint(0), what="there is no usable GPU here")

    def call(self, name: str, *args: object, what: str = "the CUDA driver failed") -> None:
        function = getattr(self._library, name, None)
        if function is None:
            raise Unsupported(f"the CUDA driver has no {name}: a dma-buf needs one for CUDA 11.7 or later")
        if status := function(*args):
            text = c_char_p()
            self._library.cuGetErrorName(status, byref(text))
            raise Unsupported(f"{what} ({name} gave {text.value.decode() if text.value else status})")

    def number(self, name: str, *args: object, what: str = "the CUDA driver failed") -> int:
        """Calls a function whose first argument receives an integer."""
        result = c_int()
        self.call(name, byref(result), *args, what=what)
        return result.value

    @contextlib.contextmanager
    def context_of(self, device: int) -> Iterator[None]:
        """The device's primary context, which frameworks allocate in, whichever is current on this thread."""
        context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        with contextlib.ExitStack() as undo:
            undo.callback(self.call, "cuDevicePrimaryCtxRelease_v2", device)
            self.call("cuCtxPushCurrent_v2", context)
            undo.callback(self.call, "cuCtxPopCurrent_v2", byref(context))
            yield


_driver = functools.cache(_Driver)


def pci_address(name: str) -> str:
    """Of "cuda:N", as this process numbers its GPUs."""
    prefix, _, digits = name.partition(":")
    if prefix != "cuda" or not digits.isdecimal():
        raise ValueError(f'near must give the number of a GPU, as in "cuda:0", not {name!r}')
    driver = _driver()
    count = driver.number("cuDeviceGetCount")
    if int(digits) >= count:
        raise ValueError(f"near is {name!r}, but this process sees {count} GPUs")
    address = ctypes.create_string_buffer(32)
    driver.call("cuDeviceGetPCIBusId", address, len(address), driver.number("cuDeviceGet", int(digits)))
    return address.value.decode().lower()


class Exported(NamedTuple):
    dma_buf: io.FileIO
    start: int
    size: int
    read_only: bool


def _size(interface: Mapping[str, Any]) -> int:
    shape, strides = interface["shape"], interface.get("strides")
    size = int(interface["typestr"][2:].partition("[")[0])
    if math.prod(shape) == 0:
        raise ValueError("the tensor is empty")
    if interface.get("mask") is not None:
        raise ValueError("the tensor has a mask, which cannot be transferred")
    for axis in reversed(range(len(shape))):
        if strides is not None and shape[axis] > 1 and strides[axis] != size:
            raise ValueError("the tensor is not contiguous: see tensor.contiguous()")
        size *= shape[axis]
    return size


def _interface(tensor: Any) -> Mapping[str, Any] | None:
    """PyTorch refuses to give one for fp8, and for a tensor that requires grad, though their bytes are as good."""
    if getattr(tensor, "is_cuda", None) is not True:
        return getattr(tensor, "__cuda_array_interface__", None)
    if str(tensor.layout) != "torch.strided":
        raise ValueError("the tensor is not dense: see tensor.to_dense()")
    item = tensor.element_size()
    strides = [stride * item for stride in tensor.stride()]
    return {"data": (tensor.data_ptr(), False), "shape": tensor.shape, "strides": strides, "typestr": f"|V{item}"}


def export(tensor: object) -> Exported:
    """A dma-buf of the pages that the tensor lies in, once the work that produces it is done."""
    interface = _interface(tensor)
    if interface is None:
        raise TypeError(
            f"register takes GPU memory, and this {type(tensor).__name__} has no __cuda_array_interface__: "
            "for the host's memory, use alloc()"
        )
    size, (address, read_only) = _size(interface), interface["data"]
    driver, pointer = _driver(), c_uint64(address)

    def attribute(which: int) -> int:
        return driver.number("cuPointerGetAttribute", which, pointer, what="the tensor is not in a GPU's memory")

    device = driver.number("cuDeviceGet", attribute(_POINTER_DEVICE_ORDINAL))
    with driver.context_of(device):
        if attribute(_POINTER_MEMORY_TYPE) != _MEMORY_TYPE_DEVICE or attribute(_POINTER_IS_MANAGED):
            raise Unsupported(f"managed and host memory have no dma-buf: use the GPU's own, {_COPY_INSTEAD}")
        if not driver.number("cuDeviceGetAttribute", _DEVICE_DMA_BUF_SUPPORTED, device):
            raise Unsupported(f"this GPU gives no dma-buf: load NVIDIA's open kernel modules, {_COPY_INSTEAD}")

        # Before version 3, which is what PyTorch gives, the interface does not say which stream is at work.
        if interface.get("version", 0) < 3:
            driver.call("cuCtxSynchronize")
        elif interface.get("stream") is not None:
            driver.call("cuStreamSynchronize", c_void_p(interface["stream"]))
        # Makes cudaMemcpy return only when the data is there. Memory from cuMemMap does not take it.
        with contextlib.suppress(Unsupported):
            driver.call("cuPointerSetAttribute", byref(c_int(1)), _POINTER_SYNC_MEMOPS, pointer)

        # Not the range of its allocation: in an expandable segment, one tensor spans several.
        start = address % mmap.PAGESIZE
        pages = -(-(start + size) // mmap.PAGESIZE)
        fd = driver.number(
            "cuMemGetHandleForAddressRange",
            c_uint64(address - start),
            c_size_t(pages * mmap.PAGESIZE),
            _RANGE_HANDLE_DMA_BUF_FD,
            c_uint64(0),
            what="the driver gives no dma-buf of the tensor: its allocator must ask for memory that GPUDirect RDMA "
            "can reach",
        )
    return Exported(io.FileIO(fd), start, size, read_only)
