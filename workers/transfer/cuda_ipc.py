"""Keeps a same-node peer's GPU memory mapped while that peer lives, and no longer.

UCX's own cache of CUDA IPC mappings lasts until this process exits, so a stopped peer's KV pool would stay allocated.
With that cache off, UCX opens and closes the handle around each read. The driver counts the opens of a handle, so
while Crossfeed holds one too, those of UCX cost next to nothing.
"""

import ctypes
import functools

HANDLE_BYTES = 64
_LAZY_ENABLE_PEER_ACCESS = 1


class _IpcMemHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


def export_handle(address: int) -> bytes:
    """The IPC handle of the allocation that holds `address`. Empty if it has none, as with expandable segments."""
    base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), _IpcMemHandle()
    if _driver().cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)):
        return b""
    return b"" if _driver().cuIpcGetMemHandle(ctypes.byref(handle), base) else bytes(handle)


def open_handle(handle: bytes) -> int | None:
    """Maps a peer's allocation. None if this GPU cannot reach it, in which case UCX takes another transport."""
    address = ctypes.c_uint64()
    error = _driver().cuIpcOpenMemHandle_v2(
        ctypes.byref(address), _IpcMemHandle.from_buffer_copy(handle), _LAZY_ENABLE_PEER_ACCESS
    )
    return None if error else address.value


def close_handle(address: int) -> None:
    _driver().cuIpcCloseMemHandle(ctypes.c_uint64(address))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
