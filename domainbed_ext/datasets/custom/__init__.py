"""The user's own images, in folders or listed in a sheet."""
