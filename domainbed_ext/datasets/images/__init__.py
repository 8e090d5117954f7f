"""Single image files: decoding, hashing and transforming them."""
