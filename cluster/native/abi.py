"""Calls into TensorFlow's C++ by mangled name, for what its C API has no way to do."""

import ctypes
import functools
import mmap
import platform
from collections.abc import Iterable, Sequence
from typing import Any

from cluster.native.library import api, checked, load

WORD = ctypes.c_void_p
WORD_BYTES = ctypes.sizeof(WORD)
# How std::string is spelled inside a symbol.
STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
DEFAULT_ENVIRONMENT = "_ZN3tsl3Env7DefaultEv"
_CHECKED_VERSIONS = ("2.22.",)


def offers(symbols: Iterable[str]) -> bool:
    """Whether this build has them, and is one whose layouts and calling convention were checked."""
    return (
        platform.machine() == "x86_64"
        and api.TF_Version().decode().startswith(_CHECKED_VERSIONS)
        and all(hasattr(load(), symbol) for symbol in symbols)
    )


@functools.cache
def _function(symbol: str, argument_count: int) -> Any:
    return ctypes.CFUNCTYPE(WORD, *[WORD] * argument_count)((symbol, load()))


def call(symbol: str, *arguments: Any) -> int:
    """Every argument is a pointer or an integer. A result that is an object is written to the first."""
    return int(_function(symbol, len(arguments))(*arguments) or 0)


def call_checked(symbol: str, *arguments: Any) -> None:
    """For a function that returns an absl::Status. A TF_Status is one and nothing more, so it takes the result."""
    checked(lambda status: call(symbol, status, *arguments))()


def word_at(address: int) -> int:
    return WORD.from_address(address).value or 0


def address_of(function: Any) -> int:
    return ctypes.cast(function, WORD).value or 0


def vtable(symbol: str) -> int:
    """What the first word of each instance of the class points to."""
    return address_of(load()[symbol]) + 2 * WORD_BYTES


def class_name(table: int) -> str:
    """Mangled, from the type information that lies before a vtable."""
    return ctypes.string_at(word_at(word_at(table - WORD_BYTES) + WORD_BYTES)).decode()


def replace_virtual(table: int, index: int, function: Any) -> None:
    """Change one virtual method of a class, for all its instances."""
    libc, entry = ctypes.CDLL(None), table + index * WORD_BYTES
    if libc.mprotect(WORD(entry & -mmap.PAGESIZE), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
        WORD.from_address(entry).value = address_of(function)


def disable_virtual(table: int, index: int) -> None:
    # Any function will do that has no effect.
    replace_virtual(table, index, ctypes.CDLL(None).getpid)


def never_freed(words: Sequence[int]) -> ctypes.Array[ctypes.c_void_p]:
    """Memory that outlives the interpreter, since TensorFlow's threads do."""
    calloc = ctypes.CDLL(None).calloc
    calloc.restype = WORD
    array = (WORD * len(words)).from_address(calloc(len(words), 8))
    array[:] = list(words)
    return array
