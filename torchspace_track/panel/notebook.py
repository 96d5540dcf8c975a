"""The panel as the output of a notebook cell."""

from dataclasses import dataclass, field
from html import escape


@dataclass(frozen=True)
class Inline:
    """A page that Jupyter, Colab and VS Code display with no server and no network."""

    html: str = field(repr=False)
    height: int

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="torchspace_track" sandbox="allow-scripts" srcdoc="{escape(self.html)}" '
            f'style="width:100%;height:{self.height}px;border:0"></iframe>'
        )


def inline(html: str, height: int) -> Inline:
    if not isinstance(height, int) or height <= 0:
        raise ValueError(f"height must be a positive whole number of pixels, not {height!r}")
    return Inline(html, height)
