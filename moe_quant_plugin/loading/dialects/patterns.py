"""Matching module names against the lists and regular expressions in a config, in bounded time and memory."""

import contextlib
import fnmatch
import time
from collections.abc import Iterable, Iterator

import regex

from moe_quant_plugin.plain_text import plain_error

_MATCH_SECONDS = 1.0
_TOTAL_SECONDS = 30.0
_MAX_GLOB = 1024  # characters; translating one can take their square
_MAX_PATTERN = 100_000
# Repeats are unrolled when a pattern is compiled, into about 100 bytes a character, and that has no timeout.
_MAX_UNROLLED = 200_000  # characters that this adds to all patterns together
_TOKEN = regex.compile(r"\\.|\{(\d+)|.", regex.DOTALL)


def _unusable(pattern: str, cause: object) -> ValueError:
    return plain_error(f"the pattern {pattern!r:.200} in the quantization config is not usable ({cause}); correct it")


class _Budget:
    """The processor time that all patterns of one list share."""

    def __init__(self) -> None:
        self._seconds_left = _TOTAL_SECONDS

    @contextlib.contextmanager
    def spending(self, pattern: str, task: str) -> Iterator[None]:
        start = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            yield
        except (TimeoutError, MemoryError):
            raise plain_error(
                f"the pattern {pattern!r:.200} in the quantization config takes too long to {task}; simplify it"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - start


class NameList:
    """Entries that name a module or one of its parents: by any run of whole components, or by a shell glob."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = {entry.strip(".") for entry in entries}
        self._globs = sorted(name for name in self._names if any(mark in name for mark in "*?["))
        self._budget = _Budget()
        for glob in self._globs:
            if len(glob) > _MAX_GLOB:
                raise _unusable(glob, "it is too long")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __bool__(self) -> bool:
        return bool(self._names)

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = {".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop)}
        return not runs.isdisjoint(self._names) or any(self._matches(glob, runs, module) for glob in self._globs)

    def _matches(self, glob: str, runs: set[str], module: str) -> bool:
        with self._budget.spending(glob, f"match {module}"):
            return bool(fnmatch.filter(runs, glob))


def _unrolled_size(pattern: str) -> int:
    """About the most characters that writing out the repeats can add, or else a number above the limit.

    Without parsing the pattern, we take a group, or a set with a count, to reach back to its start.
    """
    added, last = 0, ""
    for token in _TOKEN.finditer(regex.sub(r"(?<!\\)[\s\x1c-\x1f]", "", pattern)):
        copies = int(token[1].lstrip("0")[:10] or 0) if token[1] else int(token[0] == "+")
        added += copies * (token.start() + added if last == ")" else token.start() if last == "]" and token[1] else 1)
        if added > _MAX_UNROLLED:
            break
        last = token[0]
    return added


class Expressions:
    """Regular expressions anchored at the start of a name. They share one budget of time, and one of memory."""

    def __init__(self) -> None:
        self._compiled: dict[str, regex.Pattern] = {}
        self._budget, self._unrolled = _Budget(), 0

    def add(self, pattern: str) -> None:
        if len(pattern) > _MAX_PATTERN or "#" in pattern:  # a comment could hide a repeat
            raise _unusable(pattern, "it has a comment" if "#" in pattern else "it is too long")
        self._unrolled += _unrolled_size(pattern)
        if self._unrolled > _MAX_UNROLLED:
            raise _unusable(pattern, "it repeats too often")
        with self._budget.spending(pattern, "compile"):
            try:
                self._compiled[pattern] = regex.compile(pattern)
            except Exception as error:  # the library lets many kinds through for a malformed pattern
                raise _unusable(pattern, error) from None

    def matches(self, pattern: str, module: str) -> bool:
        """Whether an added pattern matches."""
        with self._budget.spending(pattern, f"match {module}"):
            return self._compiled[pattern].match(module, timeout=_MATCH_SECONDS) is not None
