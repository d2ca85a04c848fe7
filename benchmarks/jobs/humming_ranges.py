"""Keeps Humming from compiling kernels that a job never launches, which would take most of a run.

Humming has a kernel for each range of M, and compiles them all at a layer's first call. Dropping the other
ranges cannot change its choice: a count that is in none is an error.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def only_for(m_values: Iterable[int]) -> AbstractContextManager[Any]:
    """A context for the job's calls. It may be entered again."""
    from humming.kernel.humming import HummingKernel

    wanted, resolve = {1, *m_values}, HummingKernel._resolve_configs  # its launcher always looks up M = 1

    def resolve_wanted(*arguments: Any) -> tuple[Any, Any, Any]:
        layer, compute, ranges = resolve(*arguments)
        if not isinstance(ranges, dict):
            ranges = [entry for entry in ranges if any(entry[0] < count <= entry[1] for count in wanted)]
        return layer, compute, ranges

    # Humming caches kernels by layer, and another job may time that layer at other M, so each job gets its own cache.
    return mock.patch.multiple(HummingKernel, _resolve_configs=staticmethod(resolve_wanted), _str2kernel_cache={})
