"""Matching module names against the lists and regular expressions in a config, in bounded time."""

import fnmatch
import math
import time
from collections.abc import Iterable

import regex

_MATCH_SECONDS = 1.0
_TOTAL_SECONDS = 30.0
_MAX_REPEATS = 100_000  # counted repeats are unrolled when a pattern is compiled, and that has no timeout


class NameList:
    """Entries that name a module or one of its parents: by any run of whole components, or by a shell glob."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = {entry.strip(".") for entry in entries}
        self._globs = [name for name in self._names if any(mark in name for mark in "*?[")]

    def __bool__(self) -> bool:
        return bool(self._names)

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = {".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop)}
        return not runs.isdisjoint(self._names) or any(fnmatch.filter(runs, glob) for glob in self._globs)


class Expressions:
    """Regular expressions anchored at the start of a name. They share one budget of processor time."""

    def __init__(self) -> None:
        self._compiled: dict[str, regex.Pattern] = {}
        self._seconds_left = _TOTAL_SECONDS

    def add(self, pattern: str) -> None:
        counts = regex.findall(r"\{(\d+)", regex.sub(r"\s", "", pattern))
        try:
            if math.prod(max(1, int(count)) for count in counts) > _MAX_REPEATS:
                raise ValueError("it repeats too often")
            self._compiled[pattern] = regex.compile(pattern)
        except (regex.error, ValueError, RecursionError, OverflowError) as error:
            raise ValueError(
                f"the pattern {pattern!r:.200} in the quantization config is not usable ({error}); correct it"
            ) from None

    def matches(self, pattern: str, module: str) -> bool:
        """Whether an added pattern matches."""
        start = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return self._compiled[pattern].match(module, timeout=_MATCH_SECONDS) is not None
        except (TimeoutError, MemoryError):
            raise ValueError(
                f"the pattern {pattern!r:.200} in the quantization config takes too long to match {module}; simplify it"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - start
