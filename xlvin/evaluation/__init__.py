"""Evaluate a trained model: episodes, statistics, learning curves and videos."""
