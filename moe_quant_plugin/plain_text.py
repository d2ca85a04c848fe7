"""Text that quotes a checkpoint, made safe for a terminal or a log. It imports nothing, so anything may use it."""

_MAX_MESSAGE = 4000


def plain(text: str) -> str:
    """The text on one line, with the characters that a terminal would act on as escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def plain_error(message: str) -> ValueError:
    """An error that quotes a checkpoint. A long one keeps its subject and its remedy, and loses its middle."""
    if len(message) > _MAX_MESSAGE:
        message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
    return ValueError(plain(message))
