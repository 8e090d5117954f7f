"""Seeds, derived as DomainBed derives them."""

import hashlib


def seed_hash(*values: object) -> int:
    """Pass plain Python values: the hash is of their text, and NumPy's scalars print differently."""
    digest = hashlib.md5(str(values).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest, "big") % 2**31
