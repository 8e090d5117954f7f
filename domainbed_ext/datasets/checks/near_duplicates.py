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
# Each round sorts the hashes by a random choice of their bits, and compares each with its next few.
_ROUNDS, _SORTED_BITS, _NEXT = 40, 32, 2
_BITS_IN = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def hashes(images: Iterable[np.ndarray]) -> np.ndarray:
    """A row of BITS packed bits for each image of shape (height, width, 3)."""
    rows = [np.packbits(imagehash.phash(Image.fromarray(pixels), _SIDE).hash) for pixels in images]
    return np.array(rows, np.uint8).reshape(-1, BITS // 8)


def groups(packed: np.ndarray) -> list[np.ndarray]:
    """The positions in each set of copies."""
    random, count = np.random.default_rng(0), len(packed)
    pairs = [np.zeros((2, 0), np.int32)]
    for _ in range(_ROUNDS):
        keys = np.zeros(count, np.uint32)
        for bit in random.choice(BITS, _SORTED_BITS, replace=False).tolist():
            keys = keys << 1 | packed[:, bit // 8] >> bit % 8 & 1
        order = np.argsort(keys, kind="stable").astype(np.int32)
        for offset in range(1, _NEXT + 1):
            near = np.stack([order[:-offset], order[offset:]])
            pairs.append(near[:, _BITS_IN[packed[near[0]] ^ packed[near[1]]].sum(1) <= MOST_DIFFERENT_BITS])
        pairs = [np.unique(np.concatenate(pairs, axis=1), axis=1)]
    graph = sparse.coo_array((np.ones(pairs[0].shape[1], bool), tuple(pairs[0])), (count, count))
    group_of = sparse.csgraph.connected_components(graph, directed=False)[1]
    copies = np.flatnonzero(np.bincount(group_of)[group_of] > 1)
    copies = copies[np.argsort(group_of[copies], kind="stable")]
    return np.split(copies, np.flatnonzero(np.diff(group_of[copies])) + 1) if len(copies) else []
