"""Where decoded images, frozen prefixes, files' digests, trials' verdicts and the demo's digits are kept."""

import os
from pathlib import Path

import platformdirs

VARIABLE = "DOMAINBED_EXT_CACHE"


def cache_dir() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("domainbed_ext")).expanduser()


def demo_dir() -> Path:
    return cache_dir() / "demo_digits_v1"


def verdicts_dir() -> Path:
    return cache_dir() / "trials_v1"


def prefixes_dir() -> Path:
    return cache_dir() / "prefixes_v1"


def digests_dir() -> Path:
    return cache_dir() / "digests_v1"
