"""`secoc` with a socket that tells how much of its heap is in use: python -m tests.soak.metered SOCKET ARGS

The size of a heap also counts the freed memory that glibc and Python keep. Their caches fill for hours, which
looks like a slow leak and would hide one.
"""

import ctypes
import gc
import runpy
import socket
import sys
import threading

from tests.support import Process

# Python's objects come from malloc too, and malloc counts each freed block as free.
_ALL_FROM_MALLOC = {"PYTHONMALLOC": "malloc", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class MeteredProcess(Process):
    def __init__(self, arguments, stem):
        self._meter = str(stem.with_suffix(".heap"))
        super().__init__(arguments, stem, (sys.executable, "-m", __name__, self._meter), _ALL_FROM_MALLOC)

    def heap_in_use_kb(self):
        with socket.socket(socket.AF_UNIX) as meter:
            meter.connect(self._meter)
            return int(meter.recv(32))


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split()]


def _answer(listener):
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    while True:
        with listener.accept()[0] as asker:
            gc.collect()  # this also empties Python's free lists
            sys._clear_type_cache()
            heap = mallinfo()
            asker.sendall(b"%d" % ((heap.uordblks + heap.hblkhd) // 1024))


if __name__ == "__main__":
    listener = socket.create_server(sys.argv.pop(1), family=socket.AF_UNIX)
    threading.Thread(target=_answer, args=(listener,), daemon=True).start()
    runpy.run_module("secoc_tools", run_name="__main__")
