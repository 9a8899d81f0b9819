"""Where files that can be made again are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """NEARVOTE_CACHE, or else the user's cache folder. It may not exist yet."""
    import platformdirs

    return Path(os.environ.get("NEARVOTE_CACHE") or platformdirs.user_cache_dir("nearvote"))
