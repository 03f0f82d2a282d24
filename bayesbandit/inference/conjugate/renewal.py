"""Give some parameters of a linear-Gaussian posterior their prior back, given the others.

Each parameter is a function of its own ε and its parents', and a kept one has only kept parents.
So the kept ε keep their marginal, and the others are standard normal again.
"""

from typing import Any

import numpy as np

from bayesbandit.inference.conjugate.gaussian import GaussianPosterior


def can_renew(match: Any, is_kept: np.ndarray) -> bool:
    """Not if arms keep ε of their own and lose one that they share, which would couple them."""
    kept = is_kept[match.positions[0]]
    n_local = len(kept) - match.n_shared
    return bool(kept[n_local:].all() or not kept[:n_local].any())


def renew(posterior: GaussianPosterior, is_kept: np.ndarray) -> None:
    """With the kept columns last, the last rows of a triangular root are their marginal's."""
    state, in_block = posterior.state, is_kept[posterior.match.positions[0]]
    kept, lost = np.flatnonzero(in_block), np.flatnonzero(~in_block)
    with_z = np.append(kept, len(in_block))
    root = np.linalg.qr(state[..., :-1, np.append(lost, with_z)], mode="r")
    root = root[..., len(lost) :, len(lost) :]
    renewed = np.broadcast_to(posterior.prior, state.shape).copy()
    signs = np.sign(np.diagonal(root, axis1=-2, axis2=-1))
    renewed[..., kept[:, None], with_z] = signs[..., None] * root
    renewed[..., -1, with_z] = state[..., -1, with_z]
    posterior.state = renewed
