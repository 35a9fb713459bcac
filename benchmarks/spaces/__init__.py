"""Continuous actions, image observations, and the xlvin policies for DQN, SAC, PPO and MaskablePPO."""
