"""Finds resized and re-encoded copies by their perceptual hashes, without comparing all pairs."""

from collections.abc import Iterable

import imagehash
import numpy as np
from PIL import Image
from scipy import sparse

_SIDE = 16
BITS = _SIDE**2
# Two unrelated pictures differ in about half of the bits.
MOST_DIFFERENT_BITS = 24
# Each round sorts the hashes by a random choice of their bits, and compares each hash with its next few.
_ROUNDS = 40
_SORTED_BITS = 32
_NEIGHBOURS = 2
_ONES_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def hashes(images: Iterable[np.ndarray]) -> np.ndarray:
    """Returns a row of BITS packed bits for each image of shape (height, width, 3)."""
    rows = [np.packbits(imagehash.phash(Image.fromarray(pixels), _SIDE).hash) for pixels in images]
    return np.array(rows, np.uint8).reshape(-1, BITS // 8)


def groups(packed: np.ndarray) -> list[np.ndarray]:
    """Returns the positions in each set of copies, given the images' hashes."""
    first, second = _near_pairs(packed)
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), (len(packed), len(packed)))
    _, group_of = sparse.csgraph.connected_components(graph, directed=False)
    copies = np.flatnonzero(np.bincount(group_of)[group_of] > 1)
    if not len(copies):
        return []
    copies = copies[np.argsort(group_of[copies], kind="stable")]
    return np.split(copies, np.flatnonzero(np.diff(group_of[copies])) + 1)


def _near_pairs(packed: np.ndarray) -> np.ndarray:
    """Returns the positions of hashes that are near each other, as an array of shape (2, pairs)."""
    random = np.random.default_rng(0)
    pairs = np.zeros((2, 0), np.int32)
    for _ in range(_ROUNDS):
        keys = np.zeros(len(packed), np.uint32)
        for bit in random.choice(BITS, _SORTED_BITS, replace=False).tolist():
            byte, place = divmod(bit, 8)
            keys = (keys << 1) | ((packed[:, byte] >> place) & 1)
        order = np.argsort(keys, kind="stable").astype(np.int32)
        candidates = np.hstack([np.stack([order[:-gap], order[gap:]]) for gap in range(1, _NEIGHBOURS + 1)])
        distances = _ONES_IN_BYTE[packed[candidates[0]] ^ packed[candidates[1]]].sum(axis=1)
        pairs = np.unique(np.hstack([pairs, candidates[:, distances <= MOST_DIFFERENT_BITS]]), axis=1)
    return pairs
