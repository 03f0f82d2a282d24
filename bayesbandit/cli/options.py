"""Options that name the columns of a log."""

from collections.abc import Sequence


def named_columns(option: str, words: Sequence[str]) -> dict[str, list[str]]:
    """From words like ``x=age,income``, or ``region`` for a column with that same name."""
    found = {}
    for word in words:
        name, has_columns, text = word.partition("=")
        columns = [column.strip() for column in (text if has_columns else name).split(",")]
        if not name or not all(columns) or (not has_columns and len(columns) > 1):
            raise ValueError(
                f"{option} takes NAME or NAME=COLUMN,COLUMN, not {word!r}. Repeat it for each name."
            )
        found[name.strip()] = columns
    return found


def context_columns(words: Sequence[str]) -> dict[str, list[str]] | None:
    """None if nothing was said about contexts."""
    return {} if words == ["none"] else named_columns("--context", words) or None
