"""The function that shows or clears the cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from domainbed_ext.api.command import command
from domainbed_ext.utils.cache_dir import DESCRIPTION_FILE, cache_dir, clear_cache, features_dir, images_dir, size_of


@dataclass(frozen=True)
class CacheContents:
    """What the cache holds.

    Attributes:
        folder: Where the cache is.
        image_bytes: The size of the decoded images.
        features: A description and the size in bytes of each set of cached features.
    """

    folder: Path
    image_bytes: int
    features: list[tuple[str, int]]

    def __str__(self) -> str:
        lines = [f"{self.folder}: {self.image_bytes / 1e9:.2f} GB of decoded images"]
        for description, size in self.features:
            lines.append(f"{size / 1e9:.2f} GB of cached features of {description}")
        return "\n".join(lines)


@command()
def cache(command: Literal["show", "clear"] = "show") -> CacheContents:
    """Shows or clears the cache of decoded images, features and autotuning's results. DOMAINBED_EXT_CACHE moves it.

    Args:
        command: `show` only measures the cache. `clear` first removes all that no running job is writing.

    Returns:
        What the cache holds afterwards.

    Examples:
        >>> import domainbed_ext
        >>> domainbed_ext.cache("show").image_bytes >= 0
        True
    """
    if command == "clear":
        clear_cache()
    features = [
        (description.read_text("utf-8", "replace"), size_of(description.parent))
        for description in sorted(features_dir().glob(f"*/{DESCRIPTION_FILE}"))
    ]
    return CacheContents(cache_dir(), size_of(images_dir()), features)
