"""Standard graph neural networks with the executor's interface, as baselines. No agent imports this package."""
