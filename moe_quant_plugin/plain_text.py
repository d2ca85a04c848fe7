"""Text that quotes a checkpoint, made safe for a terminal or a log. Any module may import this one."""

import contextlib
from collections.abc import Iterator

_MAX_MESSAGE = 4000


def plain(text: str) -> str:
    """The text on one line, with the characters that a terminal would act on as escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def abridged(message: str) -> str:
    """`plain`, and a long message keeps its subject and its remedy but loses its middle."""
    if len(message) > _MAX_MESSAGE:
        message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
    return plain(message)


def plain_error(message: str) -> ValueError:
    """An error that quotes a checkpoint."""
    return ValueError(abridged(message))


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    """Put the layer's name before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise plain_error(f"{layer}: {error}") from None
