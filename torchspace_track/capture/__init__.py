"""Turns the steps of a live model into `Step`s and `Sample`s."""
