"""The `xlvin explain` command."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from xlvin.cli.env_kwargs import parse_env_kwargs
from xlvin.cli.terminal import (
    EnvKwargOverrideOption,
    RunDirectoryArgument,
    TrustCodeOption,
    set_single_thread,
    split_list,
)
from xlvin.errors import InputError
from xlvin.validation import validate_int


def explain(
    run_directory: RunDirectoryArgument,
    step: Annotated[int, Option(help="The number of env steps to take before the action that is explained.")] = 0,
    seed: Annotated[int, Option(help="The seed with which the env is reset.")] = 1_000_000,
    depth: Annotated[
        int, Option(help="The length, in env steps, of the forecast and of the rollouts that measure its error.")
    ] = 8,
    feature_names: Annotated[
        str | None,
        Option(metavar="NAMES", help="A comma-separated name for each feature of the observation. [default: indices]"),
    ] = None,
    env_kwarg: EnvKwargOverrideOption = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Plot the explanation to a new .png, .svg or .pdf.")
    ] = None,
    trust_code: TrustCodeOption = False,
) -> None:
    """Show the plan behind one action of a run's final policy, its forecast, and the world model's error."""
    from stable_baselines3.common.utils import set_random_seed

    from xlvin.env_factory import check_env_compatibility, make_env
    from xlvin.evaluation.action_masks import read_action_masks, uses_action_masks
    from xlvin.inspection import explainer
    from xlvin.inspection.decisions import predict_decision
    from xlvin.inspection.explanation import PLOT_SUFFIXES
    from xlvin.output_files import validate_output_path
    from xlvin.runs.directory import MAX_SEED, Run

    validate_int("step", step, 0)
    validate_int("seed", seed, 0, MAX_SEED)
    plot_path = out and validate_output_path(out, "plot", PLOT_SUFFIXES)
    set_single_thread()
    run = Run.open(run_directory)
    run.check_env_module(trust_code)
    model = run.load_model(trust_code=trust_code)
    set_random_seed(seed)  # after loading, which restores the training seed
    env_kwargs = run.settings.env_kwargs | parse_env_kwargs(env_kwarg)
    with redirect_stdout(sys.stderr), make_env(run.settings.env_id, env_kwargs) as env:
        check_env_compatibility(model, env)
        uses_masks = uses_action_masks(model, env)
        observation, _ = env.reset(seed=seed)
        state, masks = None, read_action_masks(env) if uses_masks else None
        for step_index in range(step):
            decision = predict_decision(model, observation, state, masks)
            observation, _, terminated, truncated, _ = env.step(decision.action[()])  # a scalar if it is 0-d
            if terminated or truncated:
                raise InputError(f"step must be <= {step_index:,}, the episode's last action, got {step:,}.")
            state, masks = decision.next_state, read_action_masks(env) if uses_masks else None
        names = split_list(feature_names)
        explanation = explainer.explain(
            model, observation, env, depth=depth, seed=seed, feature_names=names, state=state, action_masks=masks
        )
    print(f"{run.settings.env_id}, seed {seed}, step {step:,}\n{explanation}")
    if plot_path is not None:
        explanation.draw(plot_path)
        print(f"\nPlot: {plot_path}")
