"""Functions over finished recordings: their curves, their worst layers, and how two of them differ."""
