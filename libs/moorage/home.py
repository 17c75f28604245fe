"""Where Moorage keeps its state and settings on this machine."""

import os
from pathlib import Path


def home_directory() -> Path:
    """MOORAGE_HOME, or ~/.moorage, as an absolute path. It may not exist yet."""
    return Path(os.environ.get("MOORAGE_HOME") or "~/.moorage").expanduser().absolute()
