"""Finds the copies of an image, byte for byte or re-encoded, in time and memory that grow with the number of images."""

from contextlib import suppress

import numpy as np
import xxhash

from domainbed_ext.datasets.checks.signatures import SIGNATURE, SUMS, are_blank, are_copies
from domainbed_ext.utils import row_file
from domainbed_ext.utils.cache_dir import digests_dir

# Each round sorts the signatures by the signs of some of their sums, and compares each with its next few.
_ROUNDS = 16
_SORTED_SIGNS = 32
_NEIGHBOURS = 2
_PAIRS_AT_ONCE = 2**12


def number_copies(signatures: np.ndarray, digests: np.ndarray | None = None) -> np.ndarray:
    """Returns for each image the position of its first copy, which may be its own. The result is kept in the cache.

    Args:
        signatures: A row of bytes for each image. A row of zeros stands for an unreadable image, which has no copies.
        digests: The digests of the images' files. Only they can show that two blank images are copies.
    """
    signatures = as_records(signatures)
    content = xxhash.xxh3_128(signatures.view(np.uint8).data)
    content.update(b"" if digests is None else digests.tobytes())
    folder = digests_dir() / f"copies-{content.hexdigest()}"
    cached = row_file.load_value(folder, "")
    if cached is not None:
        return np.frombuffer(cached, "<i8")
    numbers = np.arange(len(signatures))
    if digests is not None:
        readable = np.flatnonzero(signatures["size"].any(axis=1))
        numbers[readable] = readable[first_equal(digests[readable])]
    searched = np.flatnonzero((numbers == np.arange(len(numbers))) & ~are_blank(signatures))
    numbers[searched] = searched[_search(signatures[searched])]
    numbers = numbers[numbers]
    with suppress(OSError):  # without a cache, the search is made each time
        row_file.store_value(folder, "", numbers.astype("<i8").tobytes())
    return numbers


def as_records(signatures: np.ndarray) -> np.ndarray:
    """Returns signatures that are rows of plain numbers as an array of the type SIGNATURE."""
    return np.ascontiguousarray(signatures).view(SIGNATURE).ravel()


def first_equal(values: np.ndarray) -> np.ndarray:
    """Returns for each value the position at which it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def join(numbers: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merges the sets of these pairs of positions. A set's number is the position of its first member."""
    differ = numbers[first] != numbers[second]
    if not differ.any():
        return numbers
    from scipy import sparse  # slow to import, and most data has nothing to merge

    links = numbers[first[differ]], numbers[second[differ]]
    graph = sparse.coo_array((np.ones(differ.sum(), bool), links), (len(numbers), len(numbers)))
    return first_equal(sparse.csgraph.connected_components(graph, directed=False)[1][numbers])


def _search(signatures: np.ndarray) -> np.ndarray:
    numbers = np.arange(len(signatures))
    if len(signatures) < 2:
        return numbers
    # Against the median, the signs tell images apart even if all of them show the same scene.
    signs = signatures["sums"] > np.median(signatures["sums"], axis=0)
    random = np.random.RandomState(0)
    for _ in range(_ROUNDS):
        chosen = random.permutation(SUMS)[:_SORTED_SIGNS]
        keys = np.ascontiguousarray(np.packbits(signs[:, chosen], axis=1)).view(">u4").ravel()
        order = np.lexsort((signatures["sums"][:, chosen[0]], keys))
        pairs = np.hstack([np.stack([order[:-gap], order[gap:]]) for gap in range(1, _NEIGHBOURS + 1)])
        pairs = pairs[:, numbers[pairs[0]] != numbers[pairs[1]]]
        chunks = np.array_split(pairs, 1 + pairs.shape[1] // _PAIRS_AT_ONCE, axis=1)
        matches = np.concatenate([are_copies(signatures, *chunk) for chunk in chunks])
        numbers = join(numbers, *pairs[:, matches])
    return numbers
