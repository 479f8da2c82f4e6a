"""Where compiled kernels and exported models are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Return `VECSEL_CACHE`, or else the user's cache folder. All of it can be rebuilt."""
    return Path(os.environ.get("VECSEL_CACHE") or platformdirs.user_cache_dir("vecsel"))
