"""Recordings and comparisons as text: `content` says it, `terminal` and `markdown` set it."""
