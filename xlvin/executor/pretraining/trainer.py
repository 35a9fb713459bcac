"""Train an executor to imitate exact traces, with Adam followed by Levenberg-Marquardt.

An *executor* is a message-passing network that is trained to imitate one step of a dynamic program. A *trace* holds the
exact algorithm's node values after each step, as *scores*: values transformed so that higher is better. A *family* is a
named distribution of random graphs or MDPs. "Weights" in this module are the network's.

Shapes: N nodes, T steps, H latent width, C channels (independent problems on the same graph).
"""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xlvin.executor.algorithms import Algorithm
from xlvin.executor.axioms import MAX_PATH_EDGES
from xlvin.executor.network import Executor
from xlvin.executor.pretraining.recipes import Recipe
from xlvin.executor.pretraining.traces import Traces, sample_traces
from xlvin.threads import limit_to_one_thread

ProgressCallback = Callable[[str, int, int, float], None]  # (phase name, completed steps, total steps, current error)
_NoisyBatch = tuple[Traces, Tensor]  # the tensor is noise for the initial latent, [N, H]

LATENT_LOSS_WEIGHT = 0.3
LATENT_NOISE_STD = 0.3
CONVERGED_RMS_ERROR = 2e-15  # a few float64 roundings; Levenberg-Marquardt stops below it
TARGET_RELATIVE_ERROR = 1e-12  # random restarts stop below it
INITIAL_DAMPING = 1e-3
MIN_DAMPING = 1e-9
DAMPING_FACTOR = 4.0
MAX_DAMPING_INCREASES = 10  # per Levenberg-Marquardt step


def pretrain(algorithm: Algorithm | str = "value_iteration", **settings: Any) -> Executor:
    """Train an executor from random weights, and issue a `UserWarning` if its relative error is above 1e-6.

    :param algorithm: An `Algorithm`, the name of a built-in algorithm, or an import path "module:NAME".
    :param settings: Fields of `Recipe` that replace the algorithm's defaults, such as `steps` or `seed`.
    :return: The executor, with frozen float64 weights.
    :raises InputError: If the algorithm or a setting is invalid.
    """
    executor = train_executor(Recipe.for_algorithm(algorithm, **settings))
    if warning := executor.describe_approximation():
        warnings.warn(warning, stacklevel=2)
    return executor


@limit_to_one_thread
def train_executor(recipe: Recipe, report_progress: ProgressCallback = lambda *_: None) -> Executor:
    """Train up to `recipe.attempts` executors from random weights, without using the global random generators.

    :param recipe: The hyperparameters.
    :param report_progress: Called after each step with the phase name, the completed and total steps, and the error.
    :return: The executor with the lowest error on held-out traces.
    """
    generator = torch.Generator().manual_seed(recipe.seed)
    rng = np.random.default_rng(recipe.seed)
    executors = []
    for _ in range(recipe.attempts):
        executor = Executor(
            recipe.channels,
            recipe.width,
            generator,
            hidden=recipe.hidden,
            biases=recipe.biases,
            coding=recipe.algorithm.coding,
        )
        objective = _ImitationObjective(executor)
        adam_batches = _generate_noisy_batches(rng, recipe, graph_count=8, step_count=4)
        run_adam(executor.buffers(), itertools.starmap(objective.compute_loss, adam_batches), recipe, report_progress)
        # A few graphs determine a linear map, but a ReLU can put a breakpoint in any region that has no samples.
        second_order_batches = _generate_noisy_batches(
            rng, recipe, graph_count=128 if recipe.hidden else 4, step_count=2
        )
        _run_levenberg_marquardt(objective, second_order_batches, recipe, report_progress)
        executor.recipe = recipe.to_dict()
        executor.error = _measure_max_error(executor, rng, recipe)
        executors.append(executor)
        if executor.error < TARGET_RELATIVE_ERROR:
            break
    return min(executors, key=lambda executor: executor.error)


def generate_traces(
    rng: np.random.Generator, recipe: Recipe, graph_count: int, step_count: int, **sample_kwargs: int
) -> Iterator[Traces]:
    """Yield batches of traces indefinitely, cycling through `recipe.families`.

    :param rng: The random generator.
    :param recipe: Supplies the algorithm, the families, the graph size and the channel count.
    :param graph_count: The number of graphs per batch.
    :param step_count: The number of steps per trace.
    :param sample_kwargs: Further keyword arguments of `sample_traces`.
    """
    for family in itertools.cycle(recipe.families):
        yield sample_traces(
            rng,
            recipe.algorithm,
            family,
            graph_count=graph_count,
            max_nodes=recipe.most_nodes,
            channels=recipe.channels,
            step_count=step_count,
            **sample_kwargs,
        )


def _generate_noisy_batches(
    rng: np.random.Generator, recipe: Recipe, graph_count: int, step_count: int
) -> Iterator[_NoisyBatch]:
    for traces in generate_traces(rng, recipe, graph_count, step_count):
        yield traces, torch.tensor(rng.normal(0, LATENT_NOISE_STD, size=(traces.values.shape[1], recipe.width)))


def _measure_max_error(executor: Executor, rng: np.random.Generator, recipe: Recipe) -> float:
    """Return the maximum of `|error| / max(|exact score|, 1)` over one new batch of traces per family."""
    # `max_prefix_edges` starts the sources at the scores of long paths, so that short traces cover those values.
    batches = generate_traces(rng, recipe, graph_count=64, step_count=4, max_prefix_edges=MAX_PATH_EDGES)
    errors = []
    for traces in itertools.islice(batches, len(recipe.families)):
        predictions = executor.decode(traces.unroll_processor(executor, executor.encode(traces.values[0])))
        errors.append(((predictions - traces.values).abs() / traces.values.abs().clamp(min=1)).max())
    return float(torch.stack(errors).max().nan_to_num(torch.inf))


class _ImitationObjective(nn.Module):
    """The executor's residuals on a batch of traces. It is a module so that `torch.func.functional_call` applies."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self.executor = executor

    def forward(self, traces: Traces, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residuals of the decoded values, [T + 1, N, C], and of the latents, [T, N, H]."""
        executor = self.executor
        target_latents = executor.encode(traces.values)
        # Noise in the decoder's null space trains the network to contract that subspace. Otherwise rounding errors in
        # it could grow over thousands of steps.
        initial_latent = target_latents[0] + noise - executor.encode(executor.decode(noise))
        latents = traces.unroll_processor(executor, initial_latent)
        return executor.decode(latents) - traces.values, (latents - target_latents)[1:]

    def compute_loss(self, traces: Traces, noise: Tensor) -> Tensor:
        value_residuals, latent_residuals = self(traces, noise)
        return value_residuals.abs().mean() + LATENT_LOSS_WEIGHT * latent_residuals.abs().mean()


@torch.enable_grad()
def run_adam(
    weights: Iterable[Tensor], losses: Iterator[Tensor], recipe: Recipe, report_progress: ProgressCallback
) -> None:
    """Optimize `weights` in place with Adam and a one-cycle schedule, then set `requires_grad=False` on them.

    :param weights: The parameters or buffers to optimize.
    :param losses: A lazy iterator that computes one scalar loss per step from the current weights.
    :param recipe: Supplies `steps` and the peak `learning_rate`.
    :param report_progress: Called after each step with the phase name, the completed and total steps, and the loss.
    """
    weights = [weight.requires_grad_() for weight in weights]
    optimizer = torch.optim.Adam(weights, fused=True)
    for step in range(recipe.steps):
        schedule_factor = np.interp(step / recipe.steps, [0, 0.3, 0.9, 1], [0.04, 1, 0.05, 0])
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * float(schedule_factor)
        loss = next(losses)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report_progress("Adam", step + 1, recipe.steps, loss.item())
    for weight in weights:
        weight.requires_grad_(False)


@torch.enable_grad()
def _run_levenberg_marquardt(
    objective: _ImitationObjective, batches: Iterator[_NoisyBatch], recipe: Recipe, report_progress: ProgressCallback
) -> None:
    """Minimize the squared residuals in place, with at most `recipe.polish_steps` Levenberg-Marquardt steps.

    Adam plateaus at an error near 1e-3, which a discount factor of 0.99 would amplify 100 times. The network is small
    enough for a second-order method, which converges to float64 precision.
    """
    buffers = dict(objective.named_buffers())

    def unflatten_weights(flat_weights: Tensor) -> dict[str, Tensor]:
        chunks = flat_weights.split([buffer.numel() for buffer in buffers.values()])
        return {name: chunk.view_as(buffers[name]) for name, chunk in zip(buffers, chunks, strict=True)}

    def compute_residuals(flat_weights: Tensor, step_batches: list[_NoisyBatch]) -> Tensor:
        """Return all residuals as one vector, scaled so that its norm is the root-mean-square error."""
        outputs = [
            torch.func.functional_call(objective, unflatten_weights(flat_weights), batch) for batch in step_batches
        ]
        residuals = torch.cat([tensor.flatten() for output in outputs for tensor in output])
        return residuals / len(residuals) ** 0.5

    flat_weights = nn.utils.parameters_to_vector(buffers.values())
    damping = INITIAL_DAMPING
    # This dtype rounds `damping` to float32. Changing it would not reproduce the built-in executors bit for bit.
    identity = torch.eye(len(flat_weights), dtype=torch.float32)
    for step in range(recipe.polish_steps):
        step_batches = [next(batches) for _ in recipe.families]
        residuals = compute_residuals(flat_weights, step_batches)
        rms_error = residuals.norm()
        if rms_error < CONVERGED_RMS_ERROR:
            report_progress("Levenberg-Marquardt", step, step, rms_error.item())
            break
        with warnings.catch_warnings():  # torch's forward mode calls its own deprecated function
            warnings.filterwarnings("ignore", "`torch.jit.script` is not supported", FutureWarning)
            jacobian = torch.func.jacfwd(compute_residuals)(flat_weights, step_batches)
        gauss_newton_matrix = jacobian.T @ jacobian
        gradient = jacobian.T @ residuals
        for _ in range(MAX_DAMPING_INCREASES):
            candidate_weights = flat_weights - torch.linalg.solve(gauss_newton_matrix + damping * identity, gradient)
            if compute_residuals(candidate_weights, step_batches).norm() < rms_error:
                flat_weights = candidate_weights
                damping = max(damping / DAMPING_FACTOR, MIN_DAMPING)
                break
            damping *= DAMPING_FACTOR
        report_progress("Levenberg-Marquardt", step + 1, recipe.polish_steps, rms_error.item())
    objective.load_state_dict(unflatten_weights(flat_weights))
