"""Compiled kernels on disk, shared by every process of a user.

An entry appears by an atomic rename and starts with a checksum, so there are no locks to wait for or to leave
behind: processes that race write the same entry, and a damaged one counts as missing.
"""

import contextlib
import hashlib
import json
import logging
import os
import threading
import uuid
from pathlib import Path

logger = logging.getLogger(__name__)

BUNDLE = Path(__file__).resolve().parents[1] / "cubins"  # a wheel's precompiled entries, in a folder a target

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_unwritable: set[Path] = set()
_unwritable_lock = threading.Lock()


def folder() -> Path:
    """MOE_QUANT_CACHE_DIR, or else moe-quant-plugin in the XDG cache folder."""
    if chosen := os.environ.get("MOE_QUANT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "moe-quant-plugin"


def make_key(*inputs: object) -> str:
    """A file name for whatever is built from these inputs, which JSON must be able to hold."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def read(key: str, place: Path | None = None) -> bytes | None:
    """The entry's content, or None if it is missing, unreadable or damaged."""
    try:
        entry = ((place or folder()) / key).read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    """Stores an entry if the folder allows it, and warns once for a folder that does not."""
    place = folder()
    try:
        store(key, content, place)
    except OSError as error:
        _warn_once(place, error)


def store(key: str, content: bytes, place: Path) -> None:
    """Stores an entry, or raises OSError."""
    draft = place / f".{key}.{uuid.uuid4().hex}"
    try:
        place.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, content) + content)
        draft.replace(place / key)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _warn_once(place: Path, error: OSError) -> None:
    with _unwritable_lock:
        if place in _unwritable:
            return
        _unwritable.add(place)
    logger.warning(
        "Cannot write to the kernel cache %s (%s), so kernels will compile again at each start. "
        "Set MOE_QUANT_CACHE_DIR to a writable folder.",
        place,
        error.strerror,
    )
