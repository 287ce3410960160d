"""Huge pages for codes. A token streams through all of them, and on small pages that costs a tenth of its time."""

import ctypes
import sys

from torch import Tensor

_HUGE_PAGE, _SMALLEST = 2**21, 2**18
_MADV_COLLAPSE = 25  # From Linux 6.1. It changes no byte, so neighbours in the same page lose nothing.


def ask_for_huge_pages(codes: Tensor) -> None:
    """Only advice: where the system refuses, the memory stays as it is."""
    if sys.platform != "linux" or type(codes) is not Tensor or not codes.is_cpu or codes.nbytes < _SMALLEST:
        return
    advise, start = ctypes.CDLL(None).madvise, codes.data_ptr()
    for page in range(start - start % _HUGE_PAGE, start + codes.nbytes, _HUGE_PAGE):
        advise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
