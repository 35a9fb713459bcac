"""Searches. Each builds a graph from a state, and the executor computes the Bellman backups on it."""
