"""Export a policy's deterministic `predict` to ONNX, and verify the result with onnxruntime."""

import inspect
import os
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from xlvin.agents.collection import get_observation_normalizer
from xlvin.agents.inference import get_acting_module, predict_deterministically
from xlvin.agents.packing import pack_observations, unpack_observations
from xlvin.errors import InputError, XLVINError, format_missing_extra
from xlvin.output_files import create_exclusively, validate_output_path

INPUT_NAME = "observation"
TEST_OBSERVATION_COUNT = 112
MAX_STORED_TEST_OBSERVATIONS = 3 * TEST_OBSERVATION_COUNT // 4  # the others are sampled from the observation space
TEST_BATCH_SIZES = (1, 7)
# As a fraction of a continuous action's range. The decoder's softmax over the candidates amplifies the rounding errors
# of action values that are much larger than their differences.
RELATIVE_ACTION_TOLERANCE = 1e-2
MIN_AGREEMENT_FRACTION = 0.97  # below 1, because rounding can change the argmax of nearly equal action values
ONNXRUNTIME_FATAL_LOG_LEVEL = 4


class ExportResult(NamedTuple):
    """The result of the check that `export_onnx` runs before it writes the file.

    :param checked: The number of test observations.
    :param agreed: The number of those for which the ONNX model returned the same action as `model.predict`, at every
        tested batch size.
    :param normalizes: Whether the ONNX model includes the statistics of `VecNormalize`. If so, its input is the
        unnormalized observation.
    """

    checked: int
    agreed: int
    normalizes: bool


def export_onnx(model: BaseAlgorithm, path: str | os.PathLike[str]) -> ExportResult:
    """Export `model.predict(observation, deterministic=True)`, including the planner, to an ONNX file.

    The ONNX model's input is `observation`, or `observation.KEY` for each key of a `Dict` space, with shape
    `[batch, *observation_shape]`. Its output is `action`, with shape `[batch, *action_shape]`. The file is written
    only if onnxruntime reproduces the actions of `model.predict` on at least 97% of 112 test observations.

    :param model: An SB3 algorithm with an xlvin policy. It is not modified. If its env has a `VecNormalize` wrapper,
        the observation statistics are included in the file.
    :param path: The file to create. It must not exist.
    :return: The result of the check, and whether the file normalizes its input.
    :raises InputError: If `path` exists or its directory does not, the model has no planner, it uses the grid planner,
        action masks, a history or a constraint, or the `onnx` extra is not installed.
    :raises XLVINError: If the conversion fails, or the ONNX model's actions differ from those of `model.predict`.
    """
    output_path = validate_output_path(path, "policy")
    acting_module = get_acting_module(model)
    policy_name = type(model.policy).__name__
    if acting_module.settings.graph == "grid":
        raise InputError(
            "The grid planner cannot be exported, because its number of iterations depends on the map. "
            'Train with graph="tree" to export a policy.'
        )
    unsupported_features = {
        "action masks": "action_masks" in inspect.signature(model.policy.forward).parameters
        or acting_module.planner.transitions.has_masks,
        "history_length": acting_module.settings.history_length > 0,
        "constraint_function": acting_module.requires_constraint,
    }
    for feature, is_used in unsupported_features.items():
        if is_used:
            raise InputError(f"ONNX export cannot be combined with {feature}, which the ONNX model would ignore.")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if find_spec(package) is None:
            raise InputError(format_missing_extra("Exporting", package, "onnx"))
    from xlvin.export.onnx_graph import convert_to_onnx  # imports the optional packages

    normalizer = get_observation_normalizer(model)
    observations = _sample_test_observations(model, normalizer)
    inputs = _name_onnx_inputs(observations)
    example_inputs = {name: torch.as_tensor(batch[0]) for name, batch in inputs.items()}
    try:
        onnx_model = convert_to_onnx(partial(_predict_action, _copy_policy(model.policy), normalizer), example_inputs)
        onnx_actions = [_run_onnx_model(onnx_model, inputs, batch_size) for batch_size in TEST_BATCH_SIZES]
    except Exception as error:  # a custom features extractor can raise any exception type
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise XLVINError(f"This {policy_name} could not be converted to ONNX: {cause}") from error

    expected_actions = predict_deterministically(
        model, observations if normalizer is None else normalizer.normalize_obs(observations)
    )
    space = model.action_space
    tolerance = RELATIVE_ACTION_TOLERANCE * (space.high - space.low) if isinstance(space, spaces.Box) else 0
    is_close = np.abs(np.array(onnx_actions) - expected_actions) <= tolerance  # [batch sizes, observations, ...]
    match_count = int(is_close.all(0).reshape(TEST_OBSERVATION_COUNT, -1).all(1).sum())
    if match_count < MIN_AGREEMENT_FRACTION * TEST_OBSERVATION_COUNT:
        raise XLVINError(
            f"The ONNX model matched model.predict on only {match_count} of {TEST_OBSERVATION_COUNT} observations "
            f"({MIN_AGREEMENT_FRACTION:.0%} are required), so no file was written. A features extractor with "
            "data-dependent control flow, or with operations outside torch, cannot be exported."
        )
    with create_exclusively(output_path):
        output_path.write_bytes(onnx_model)
    return ExportResult(TEST_OBSERVATION_COUNT, match_count, normalizer is not None)


def _copy_policy(policy: BasePolicy) -> BasePolicy:
    """Return a frozen copy. `deepcopy` fails on the non-leaf tensors that training leaves in the distribution."""
    with torch.random.fork_rng([]):  # weight initialization must not advance the caller's generator
        policy_copy = type(policy)(**policy._get_constructor_parameters())
        policy_copy.load_state_dict(policy.state_dict())
    return policy_copy.eval().requires_grad_(False)


def _predict_action(policy: BasePolicy, normalizer: VecNormalize | None, *inputs: Tensor) -> Tensor:
    """Reimplement `VecNormalize` and `predict` in torch, so that they can be traced.

    `inputs` is one unbatched observation: one tensor, or one per key of a `Dict` space.
    """
    observation_space = policy.observation_space
    action_space = policy.action_space
    keys: list[Any] = list(observation_space) if isinstance(observation_space, spaces.Dict) else [None]
    batch = {key: tensor.unsqueeze(0) for key, tensor in zip(keys, inputs, strict=True)}
    if normalizer is not None:
        statistics: Any = normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {None: normalizer.obs_rms}
        for key, moments in statistics.items():
            mean = torch.tensor(moments.mean)
            std = torch.tensor(np.sqrt(moments.var + normalizer.epsilon))
            batch[key] = ((batch[key].double() - mean) / std).clamp(-normalizer.clip_obs, normalizer.clip_obs).float()
    action = policy._predict(batch.get(None, batch), deterministic=True).reshape(action_space.shape or ())
    if not isinstance(action_space, spaces.Box):
        return action
    low, high = torch.tensor(action_space.low), torch.tensor(action_space.high)
    action = action.to(torch.promote_types(action.dtype, low.dtype))
    return low + 0.5 * (action + 1) * (high - low) if policy.squash_output else action.clamp(low, high)


def _sample_test_observations(model: BaseAlgorithm, normalizer: VecNormalize | None) -> Any:
    """Return a batch of unnormalized observations: some from the planner's transition buffer, the others random."""
    space = model.observation_space
    buffer = get_acting_module(model).planner.transitions
    sampling_space = deepcopy(space if normalizer is None else normalizer.venv.observation_space)
    sampling_space.seed(0)
    indices = np.linspace(0, len(buffer) - 1, min(len(buffer), MAX_STORED_TEST_OBSERVATIONS)).astype(int)
    stored = [buffer.get_column("observations", indices)] if len(indices) else []
    # The buffer stores each observation packed into one array, even for a Dict space.
    sampled = [pack_observations(sampling_space.sample(), space) for _ in range(TEST_OBSERVATION_COUNT - len(indices))]
    return unpack_observations(np.concatenate(stored + sampled), space)


def _name_onnx_inputs(observations: Any) -> dict[str, np.ndarray]:
    if isinstance(observations, dict):
        return {f"{INPUT_NAME}.{key}": batch for key, batch in observations.items()}
    return {INPUT_NAME: observations}


def _run_onnx_model(onnx_model: bytes, inputs: dict[str, np.ndarray], batch_size: int) -> np.ndarray:
    """Return the actions for all test observations, computed by onnxruntime in batches of `batch_size`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = ONNXRUNTIME_FATAL_LOG_LEVEL  # errors are raised, so logging would duplicate them
    session = onnxruntime.InferenceSession(onnx_model, options, providers=["CPUExecutionProvider"])
    batches = (
        {name: array[start : start + batch_size] for name, array in inputs.items()}
        for start in range(0, TEST_OBSERVATION_COUNT, batch_size)
    )
    return np.concatenate([session.run(None, batch)[0] for batch in batches])
