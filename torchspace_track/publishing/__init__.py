"""The parts of publisher.py: where a recording goes, what it continues, and when each thing is written."""
