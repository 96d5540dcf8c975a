"""Recordings and comparisons as text: `run` and `pair` say it, `terminal` and `markdown` set it."""
