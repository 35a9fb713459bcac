"""The commands that visualize or export a run: `evaluate --video`, `explain` and `export`."""

import json
import tracemalloc
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from helpers import CounterEnv, make_small_model
from PIL import Image, ImageSequence

from xlvin.errors import InputError
from xlvin.evaluation.videos import record_video
from xlvin.runs.directory import Run, RunSettings
from xlvin.runs.training import start_run

FRAME_SHAPE = (101, 151, 3)  # odd dimensions, which H.264 does not support


class RenderingCounterEnv(CounterEnv):
    """Renders a uniform frame of brightness 40 * step count, or None at step `invalid_frame_step`.

    Rendering and the reward draw from the same generators, so rendering during evaluation would change the returns.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, length=5, render_mode=None, invalid_frame_step=None):
        super().__init__(length)
        self.render_mode = render_mode
        self.invalid_frame_step = invalid_frame_step

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward + self.np_random.random() + np.random.random(), terminated, truncated, info

    def render(self):
        self.np_random.random()
        np.random.random()
        step_count = self.state[0]
        return None if step_count == self.invalid_frame_step else np.full(FRAME_SHAPE, 40 * step_count % 256, np.uint8)


gym.register("RenderingCounter-v0", RenderingCounterEnv, disable_env_checker=True)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    # A shallow search tree and no landmark graph (`memory`) make training fast.
    settings = RunSettings("RenderingCounter-v0", 40, policy_kwargs={"depth": 2, "memory": False})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 2)  # shortens each world-model fit
        return start_run(settings, tmp_path_factory.mktemp("rendering") / "run", tensorboard=False).directory


def test_video_contains_every_frame_and_does_not_change_evaluation_results(run_cli, run_directory):
    command = f"evaluate {run_directory} --episodes 3 --stochastic --no-curve --json"
    results = [json.loads(run_cli(command + option)) for option in ("", " --video=-a:b.mp4", " --video a.gif")]
    assert results[0] == results[1] == results[2]
    header, *frames = imageio_ffmpeg.read_frames(Path("-a:b.mp4").absolute())
    assert (header["size"], header["fps"]) == ((152, 102), 10)
    np.testing.assert_allclose([frame[0] for frame in frames], range(0, 240, 40), atol=3)
    with Image.open("a.gif") as animation:
        brightness = [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(animation)]
    assert brightness == list(range(0, 240, 40))


@pytest.mark.parametrize("filename", ["long.mp4", "long.gif"])
def test_record_video_does_not_keep_frames_in_memory(filename, tmp_path):
    model = make_small_model(CounterEnv(), depth=1)
    frame_count = 150
    tracemalloc.start()
    try:
        record_video(model, RenderingCounterEnv(frame_count), tmp_path / filename, seed=0)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < frame_count * np.prod(FRAME_SHAPE) / 4
    finally:
        tracemalloc.stop()


def test_failed_video_reports_cause_and_leaves_no_file(run_cli, run_directory, monkeypatch):
    Path("old.mp4").write_text("original content")
    for options, expected_message in [
        ("old.mp4", "never overwritten"),
        ("new.avi", "one of .mp4, .gif"),
        ("new.gif --plan new.gif", "must be different files"),
        ("new.mp4 --env-kwarg invalid_frame_step=0", "must return a uint8 array"),
        ("new.mp4 --env-kwarg invalid_frame_step=3", "must return a uint8 array"),
        ("new.gif --env-kwarg invalid_frame_step=3", "must return a uint8 array"),
    ]:
        command = f"evaluate {run_directory} --episodes 1 --video {options}"
        assert expected_message in run_cli(command, expect_failure=True)
    monkeypatch.setattr(RenderingCounterEnv, "metadata", {"render_modes": []})
    assert "cannot be recorded" in run_cli(f"evaluate {run_directory} --video new.mp4", expect_failure=True)
    monkeypatch.setattr("xlvin.evaluation.videos.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\[video\]"):
        record_video(make_small_model(CounterEnv()), RenderingCounterEnv(), Path("new.mp4"), 0)
    assert [path.read_text() for path in Path().iterdir()] == ["original content"]
    assert not (run_directory / "curve.png").exists()


def test_explain_shows_action_at_requested_step(run_cli, run_directory, monkeypatch):
    monkeypatch.setattr("xlvin.inspection.transitions.EVALUATION_TRANSITION_COUNT", 20)
    model = Run.open(run_directory).load_model()
    env = RenderingCounterEnv()
    observation, _ = env.reset()
    for _ in range(3):
        action, _ = model.predict(observation, deterministic=True)
        observation = env.step(action)[0]
    output = run_cli(f"explain {run_directory} --step 2 --out explanation.png")
    assert f"step 2\nAction {action}" in output
    assert "20 test transitions" in output
    assert Path("explanation.png").stat().st_size
    assert "step must be <= 4" in run_cli(f"explain {run_directory} --step 5", expect_failure=True)


def test_grid_run_can_be_explained_but_not_exported(run_cli, maze_run_directory):
    assert "grid planner solves" in run_cli(f"explain {maze_run_directory} --env-kwarg size=11 --out plan.png")
    assert Image.open("plan.png").width == 960
    assert "grid planner cannot" in run_cli(f"export {maze_run_directory} --out maze.onnx", expect_failure=True)


def test_export_writes_onnx_model_that_matches_predict(run_cli, run_directory):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert "on 112 of 112 observations" in run_cli(f"export {run_directory} --out policy.onnx")
    batch = np.random.default_rng(0).normal(size=(7, 2)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": batch})
    assert actions.tolist() == Run.open(run_directory).load_model().predict(batch, deterministic=True)[0].tolist()
