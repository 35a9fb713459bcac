"""The RL Baselines3 Zoo config for `--algo dqn`."""

from xlvin.zoo import WORLD_MODEL_CALLBACK, make_zoo_config

hyperparams = make_zoo_config(
    policy="xlvin.XLVINDQNPolicy", n_timesteps=20_000, buffer_size=20_000, callback=WORLD_MODEL_CALLBACK
)
