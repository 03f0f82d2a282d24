"""Where a log's rows came from, so that none is counted twice or saved over.

Equal rows prove nothing: two servers may each see a click on the same arm. So each copy of a log
signs the rows that it adds.
"""

import hashlib
import os
import uuid
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from pathlib import Path

from bayesbandit.errors import DataError


def _token() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Provenance:
    """``writers[i]`` added the rows from ``starts[i]`` on. ``files`` are digests of those read."""

    experiment: str = field(default_factory=_token)
    starts: tuple[int, ...] = (0,)
    writers: tuple[str, ...] = field(default_factory=lambda: (_token(),))
    files: tuple[str, ...] = ()

    def branched(self, n_rows: int) -> "Provenance":
        """For a copy that goes its own way after this many rows."""
        kept = bisect_right(self.starts, n_rows - 1)
        starts, writers = (*self.starts[:kept], n_rows), (*self.writers[:kept], _token())
        return replace(self, starts=starts, writers=writers)

    def rows_in_common(self, n_rows: int, other: "Provenance", n_other: int) -> int:
        ends = zip((*self.starts[1:], n_rows), (*other.starts[1:], n_other), strict=False)
        pairs = zip(self.writers, other.writers, ends, strict=False)
        return max((min(end) for own, theirs, end in pairs if own == theirs), default=0)

    def with_file(self, path: str | os.PathLike[str], digest: str) -> "Provenance":
        if digest in self.files:
            raise DataError(
                f"A file with exactly the contents of {Path(path).name} was given before, and its "
                "rows are counted. If these are new rounds, read the file with pandas and pass "
                "the frame: a frame that is given twice counts twice."
            )
        return replace(self, files=(*self.files, digest))


def digest_of(path: str | os.PathLike[str]) -> str:
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
