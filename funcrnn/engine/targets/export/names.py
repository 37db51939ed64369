"""Turns the user's own names into C identifiers."""

from __future__ import annotations

import itertools
import re
import unicodedata

_LONGEST = 48
# The keywords of C and C++, and the macros in lower case that their compilers and libraries define.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else emit enum errno explicit export extern false far float for friend goto
    i386 if imaginary inline int int8_t int16_t int32_t int64_t interface linux long math_errhandling mips mutable
    namespace near new noexcept noreturn not not_eq nullptr operator or or_eq pixel private protected public register
    reinterpret_cast requires restrict return short signals signed signgam sizeof slots small static static_assert
    static_cast stderr stdin stdout struct sun switch template this thread_local throw true try typedef typeid typename
    typeof typeof_unqual uint8_t uint16_t uint32_t uint64_t union unix unsigned using vector virtual void volatile
    wchar_t while xor xor_eq""".split()  # noqa: SIM905
)


class Identifiers:
    """Gives out names in lower case, each once."""

    def __init__(self, *taken: str) -> None:
        self._taken = {*_RESERVED, *taken}

    def new(self, text: str) -> str:
        plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
        stem = "_".join(re.findall("[a-z0-9]+", plain))[:_LONGEST].rstrip("_")
        stem = stem if stem[:1].isalpha() else f"item_{stem}".rstrip("_")
        name = next(n for i in itertools.count(1) if (n := stem if i == 1 else f"{stem}_{i}") not in self._taken)
        self._taken.add(name)
        return name
