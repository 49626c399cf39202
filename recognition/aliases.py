"""Local copies of remote folders, so that a message can name the place that the user named."""

_SOURCES: dict[str, str] = {}  # by the path of the copy


def note_copy(path: object, source: str) -> None:
    _SOURCES[str(path)] = source


def as_named(text: object) -> str:
    """A path or a message, with each copy's source in place of the copy."""
    named = str(text)
    for path in sorted(_SOURCES, key=len, reverse=True):
        named = named.replace(path, _SOURCES[path])
    return named
