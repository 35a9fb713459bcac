"""The RL Baselines3 Zoo config for `--algo xlvin`."""

from xlvin.zoo import make_zoo_config

hyperparams = make_zoo_config(policy="xlvin.XLVINPolicy", n_timesteps=5000)
