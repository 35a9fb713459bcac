"""The Stable-Baselines3 (SB3) integration: the `XLVIN` algorithm, the policies and `WorldModelCallback`."""
