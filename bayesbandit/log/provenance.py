"""Where a log's rows came from, so that none is counted twice or saved over.

Equal rows prove nothing: two servers may each see a click on the same arm. So each copy of a log
signs what it adds and amends.
"""

import uuid
from bisect import bisect_left
from dataclasses import dataclass, field, replace

from bayesbandit.errors import DataError
from bayesbandit.log.columns import File

type Moment = tuple[int, int]
"""A point in the life of a log: its numbers of rows and of amendments. Neither ever falls."""


def _token() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Provenance:
    """``writers[i]`` wrote from ``starts[i]`` on. ``files`` are digests of those read."""

    experiment: str = field(default_factory=_token)
    starts: tuple[Moment, ...] = ((0, 0),)
    writers: tuple[str, ...] = field(default_factory=lambda: (_token(),))
    files: tuple[str, ...] = ()

    def branched(self, now: Moment) -> "Provenance":
        """For a copy that goes its own way from now."""
        kept = bisect_left(self.starts, now)
        starts, writers = (*self.starts[:kept], now), (*self.writers[:kept], _token())
        return replace(self, starts=starts, writers=writers)

    def last_in_common(self, now: Moment, other: "Provenance", other_now: Moment) -> Moment:
        ends = zip((*self.starts[1:], now), (*other.starts[1:], other_now), strict=False)
        pairs = zip(self.writers, other.writers, ends, strict=False)
        return max((min(end) for own, theirs, end in pairs if own == theirs), default=(0, 0))

    def with_file(self, file: File, adds: bool, amends: bool) -> "Provenance":
        """A file may be given again only if that changes nothing."""
        if file.digest not in self.files:
            return replace(self, files=(*self.files, file.digest))
        given = f"A file with exactly the contents of {file.name} was given before"
        if adds:
            raise DataError(
                f"{given}, and its rows are counted. If these are new rounds, read the file with "
                "pandas and pass the frame: a frame that is given twice counts twice."
            )
        if amends:
            raise DataError(
                f"{given}, and would undo later amendments to its rows. If that is meant, read the "
                "file with pandas and pass the frame."
            )
        return self
