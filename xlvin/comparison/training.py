"""Train a baseline graph neural network (a processor) with the executor's training traces and Adam schedule.

A *trace* holds the exact algorithm's node scores after each step. A *score* is a path value or an edge weight,
transformed so that higher is better. An edge's *candidate score* is the score that the edge would give its receiver.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from xlvin.comparison.processors import MPNN
from xlvin.executor.pretraining.recipes import Recipe
from xlvin.executor.pretraining.traces import PathTraces
from xlvin.executor.pretraining.trainer import generate_traces, run_adam
from xlvin.executor.processor import ExactProcessor

GRAPHS_PER_BATCH = 8
STEPS_PER_TRACE = 6  # enough for most graphs of 16 nodes to converge


def fit(
    processor: MPNN, *, steps: int = 3000, learning_rate: float = 2e-3, seed: int = 0, supervise_every_step: bool = True
) -> MPNN:
    """Train `processor` in place, with an L1 loss on the scores of the nodes and the candidate scores of the edges.

    :param processor: The processor to train, on the graphs of its own algorithm.
    :param steps: The number of Adam steps.
    :param learning_rate: The peak learning rate of the one-cycle schedule.
    :param seed: The seed of the training graphs.
    :param supervise_every_step: If False, the loss covers only the last message-passing step of each trace.
    :return: `processor`, with `requires_grad=False` on its parameters.
    :raises InputError: If `steps`, `learning_rate` or `seed` is out of range.
    """
    recipe = Recipe.for_algorithm(processor.algorithm, steps=steps, learning_rate=learning_rate, seed=seed)
    exact_processor = ExactProcessor(1, processor.algorithm)

    def compute_loss(traces: PathTraces) -> Tensor:
        latents = traces.unroll_processor(processor, processor.encode(traces.values[0]))
        step_losses = []
        for step in range(1 if supervise_every_step else STEPS_PER_TRACE, STEPS_PER_TRACE + 1):
            graph = traces.step_graphs[step - 1]
            latent = latents[step]
            exact_scores = traces.values[step]
            candidate_scores = processor.decode_messages(processor.compute_messages(graph, latent))
            edge_errors = candidate_scores - exact_processor.compute_messages(graph, exact_scores)
            node_errors = processor.decode(latent) - exact_scores
            step_losses.append(node_errors.abs().mean() + edge_errors.abs().mean())
        return torch.stack(step_losses).mean()

    batches = generate_traces(np.random.default_rng(seed), recipe, GRAPHS_PER_BATCH, STEPS_PER_TRACE)
    losses = (compute_loss(cast(PathTraces, traces)) for traces in batches)
    run_adam(processor.parameters(), losses, recipe, report_progress=lambda *_: None)
    return processor
