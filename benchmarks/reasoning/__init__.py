"""The accuracy of the executors on graph algorithms and MDPs, outside an RL agent."""
