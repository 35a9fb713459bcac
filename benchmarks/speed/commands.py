"""Wall-clock times of whole processes: the `xlvin` commands, and concurrent training runs."""

import os
import shlex
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from benchmarks.harness import Measurements
from benchmarks.speed.timing import Timing, serialize_timings

# A baseline is a name and a Python script that uses only SB3.
IMPORT_BASELINE = ("Importing SB3", "import stable_baselines3")
TRAINING_BASELINE = (
    "Training PPO",
    "from stable_baselines3 import PPO; PPO('MlpPolicy', 'CartPole-v1').learn(2048).save('ppo')",
)
EVALUATION_BASELINE = (
    "Evaluating PPO",
    "import gymnasium, stable_baselines3 as sb3; from stable_baselines3.common.evaluation import evaluate_policy; "
    "evaluate_policy(sb3.PPO.load('ppo'), gymnasium.make('CartPole-v1'), 10)",
)
BASELINE_BY_COMMAND = {  # the order matters: later commands read the output of `train`
    "--help": IMPORT_BASELINE,
    "train CartPole-v1 --steps 2048 --out run": TRAINING_BASELINE,
    "evaluate run --episodes 10": EVALUATION_BASELINE,
    "explain run": IMPORT_BASELINE,
    "export run --out policy.onnx": IMPORT_BASELINE,
    "compare CartPole-v1 --steps 300 --seeds 1": IMPORT_BASELINE,
    "pretrain --algorithm bellman_ford --out paths": IMPORT_BASELINE,
    "pretrain --out values": IMPORT_BASELINE,
}
# Prints the seconds of training. The first optimizer imports much of torch, so one is created before the timer starts.
TIMED_TRAINING_SCRIPT = (
    "import time, torch; from stable_baselines3 import PPO; from xlvin import XLVIN, XLVINPolicy; "
    "torch.optim.Adam([torch.zeros(1)]); start_time = time.perf_counter(); "
    "{algorithm}(XLVINPolicy, 'Acrobot-v1', seed=10).learn(1000); print(time.perf_counter() - start_time)"
)


def time_commands() -> Measurements:
    """Run each command in `BASELINE_BY_COMMAND` and its baseline once. Return the serialized timings."""
    with TemporaryDirectory() as directory:
        return serialize_timings(
            Timing(
                f"`xlvin {command}`",
                _time_python_process(["-m", "xlvin", *shlex.split(command)], directory),
                baseline_name,
                _time_python_process(["-c", baseline_script], directory),
            )
            for command, (baseline_name, baseline_script) in BASELINE_BY_COMMAND.items()
        )


def time_thread_contention() -> Measurements:
    """Time concurrent training runs with torch's default thread count and with one. Return the serialized timings."""
    return serialize_timings(
        Timing(
            f"`{algorithm}.learn(1000)`, {process_count} {'process' if process_count == 1 else 'processes'}",
            _time_concurrent_training(algorithm, process_count),
            "`OMP_NUM_THREADS=1`",
            _time_concurrent_training(algorithm, process_count, OMP_NUM_THREADS="1"),
            target_ratio=1,
        )
        for algorithm in ("XLVIN", "PPO")
        for process_count in (1, 4)
    )


def _time_python_process(arguments: list[str], working_directory: str) -> float:
    """Return the wall-clock seconds of a Python process with `arguments`, including its start-up."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=working_directory, check=True, capture_output=True)
    return time.perf_counter() - start_time


def _time_concurrent_training(algorithm: str, process_count: int, **thread_variables: str) -> float:
    """Run `TIMED_TRAINING_SCRIPT` in several concurrent processes.

    :param algorithm: The class to train, "XLVIN" or "PPO".
    :param process_count: The number of processes.
    :param thread_variables: Environment variables to set in each process, such as `OMP_NUM_THREADS="1"`. Inherited
        variables that end in `_NUM_THREADS` are removed, so torch uses its default thread count if none is given.
    :return: The wall-clock training seconds of the slowest process.
    :raises subprocess.CalledProcessError: If a process exits with a non-zero code.
    """
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", TIMED_TRAINING_SCRIPT.format(algorithm=algorithm)]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, env=environment | thread_variables)
        for _ in range(process_count)
    ]
    outputs = [process.communicate()[0] for process in processes]  # wait for all processes before raising
    for process in processes:
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return max(map(float, outputs))
