"""Where decoded images, cached features, files' digests, autotuning's results and the demo's digits are kept."""

import os
import re
from pathlib import Path

import platformdirs

VARIABLE = "DOMAINBED_EXT_CACHE"


def cache_dir() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("domainbed_ext")).expanduser()


def demo_dir() -> Path:
    return cache_dir() / "demo_digits_v2"


def verdicts_dir() -> Path:
    return cache_dir() / "trials_v1"


def prefixes_dir() -> Path:
    return cache_dir() / "prefixes_v2"


def digests_dir() -> Path:
    return cache_dir() / "digests_v2"


def earlier_versions(folder: Path) -> list[Path]:
    """What earlier releases left in place of one of these folders."""
    stem, version = re.split(r"(?<=_v)(?=\d+$)", folder.name)
    return [path for number in range(1, int(version)) if (path := folder.with_name(f"{stem}{number}")).is_dir()]
