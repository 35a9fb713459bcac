"""The commands that use a run directory, on a model with a history and an env with action masks."""

import gymnasium as gym
from gymnasium import spaces
from plants import MaskedEnv

gym.register("Masked-v0", lambda: MaskedEnv(spaces.Discrete(4)), max_episode_steps=6)  # raises on a masked action


def test_run_is_resumed_evaluated_and_explained_without_trusting_code(run_cli, monkeypatch):
    monkeypatch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 2)
    monkeypatch.setattr("xlvin.inspection.transitions.EVALUATION_TRANSITION_COUNT", 20)
    run_cli("train Masked-v0 --out run --steps 50 --envs 2 --history-length 2 --checkpoint-every 20 --no-tensorboard")
    assert "resumed from step 50" in run_cli("train run --resume --steps 70")
    assert "mean return" in run_cli("evaluate run --episodes 5 --no-curve")
    output = run_cli("explain run --step 2 --feature-names north,east,south,west")
    assert "west" in output
    assert "state is None" not in output
    assert "must have 4 names" in run_cli("explain run --feature-names north", expect_failure=True)
