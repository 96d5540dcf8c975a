"""Turns a recording into one self-contained HTML file. The viewer's source is in panels/."""

from .digest import Digest, page
from .notebook import Inline, inline

__all__ = ["Digest", "Inline", "inline", "page"]
