"""The RL Baselines3 Zoo config for `--algo sac`."""

from xlvin.zoo import WORLD_MODEL_CALLBACK, make_zoo_config

hyperparams = make_zoo_config(
    policy="xlvin.XLVINSACPolicy", n_timesteps=5000, buffer_size=100_000, callback=WORLD_MODEL_CALLBACK
)
