"""Hyperparameter configs for RL Baselines3 Zoo that apply to any env, as in `--algo ppo --conf-file xlvin.zoo.ppo`."""

from typing import Any

WORLD_MODEL_CALLBACK = "xlvin.WorldModelCallback"  # the import path, as the Zoo expects it


def make_zoo_config(**hyperparams: Any) -> dict[str, dict[str, Any]]:
    """Return a Zoo config with `hyperparams` for every env. Atari games also get SB3's wrappers and a larger budget.

    For an env id that has no entry, the Zoo uses the `"atari"` entry if it is an Atari game, and otherwise `"default"`.
    """
    atari_overrides = {
        "env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"],
        "frame_stack": 4,
        "n_timesteps": 100_000,
    }
    return {"default": hyperparams, "atari": {**hyperparams, **atari_overrides}}
