"""Samples and a graph in, findings out.

rules.py       what the user may change
anatomy.py     what the graph says about each layer; frame.py lines a sample up with it
window.py      the bounded memory that the rules read
nonfinite.py, spikes.py, flow.py, scale.py, units.py, learning.py, updates.py    the rules
incidents.py   symptoms become findings; causes.py says which explains which
monitor.py     runs all of that, step by step
"""

from .monitor import Monitor, judge
from .rules import Rules

__all__ = ["Monitor", "Rules", "judge"]
