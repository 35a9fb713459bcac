"""The RL Baselines3 Zoo config for `--algo ppo`."""

from xlvin.zoo import WORLD_MODEL_CALLBACK, make_zoo_config

hyperparams = make_zoo_config(policy="xlvin.XLVINPolicy", n_timesteps=20_480, callback=WORLD_MODEL_CALLBACK)
