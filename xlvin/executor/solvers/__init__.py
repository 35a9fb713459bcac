"""Solvers that iterate a neural or an exact Bellman backup on an MDP or a weighted graph until the values converge."""
