"""Derives seeds in the way that DomainBed does."""

import hashlib


def seed_hash(*values: object) -> int:
    """Returns a seed from the text of the values. Pass plain Python values, because NumPy's print differently."""
    digest = hashlib.md5(str(values).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest, "big") % 2**31
