"""Rotary position embedding in plain NumPy and fp64, for teaching. It shares no code with the model, and checks it.

A head's vector is read as points in a plane: x[i] with x[i + head_dim / 2]. At position m, point i is turned by m times
its frequency. A dot product sees only the angle between two points, so it depends on m - n, and not on m or n.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ruqlm_base.errors import RuqLMError

Floats = NDArray[np.float64]


def frequencies(head_dim: int, theta: float = 10000.0) -> Floats:
    """How far each pair turns from one position to the next, in radians: from 1 down towards 1 / theta."""
    if head_dim < 2 or head_dim % 2:
        raise RuqLMError(
            f"head_dim must be even and positive, not {head_dim}: RoPE turns numbers two at a time, as points in 2D"
        )
    if not 0 < theta < math.inf:
        raise RuqLMError(f"theta must be a positive number, not {theta:g}: the frequencies are its powers")
    return np.geomspace(1, 1 / theta, head_dim // 2, endpoint=False, dtype=np.float64)


def table(positions: ArrayLike, head_dim: int, theta: float = 10000.0) -> tuple[Floats, Floats]:
    """The cosine and sine for each position: [..., head_dim], with a pair's angle under both of its numbers."""
    angles = np.asarray(positions, np.float64)[..., None] * np.tile(frequencies(head_dim, theta), 2)
    return np.cos(angles), np.sin(angles)


def rotate(vectors: ArrayLike, positions: ArrayLike, theta: float = 10000.0) -> Floats:
    """Turn queries or keys, [..., head_dim], to their positions, [...]. The two shapes broadcast."""
    vectors = np.atleast_1d(np.asarray(vectors, np.float64))
    cos, sin = table(positions, vectors.shape[-1], theta)
    x, y = np.split(vectors, 2, axis=-1)
    quarter_turn = np.concatenate([-y, x], axis=-1)
    return cos * vectors + sin * quarter_turn


def score(
    query: ArrayLike, key: ArrayLike, m: ArrayLike, n: ArrayLike, theta: float = 10000.0, key_theta: float | None = None
) -> Floats:
    """The dot product of a query at position m and a key at position n. `key_theta` turns the key at other speeds."""
    return np.vecdot(rotate(query, m, theta), rotate(key, n, theta if key_theta is None else key_theta))
