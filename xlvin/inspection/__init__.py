"""Inspect a trained model: the plan behind an action, and its world model's error. See `explainer.explain`."""
