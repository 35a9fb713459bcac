"""Record an episode as an MP4 or GIF video. Frames are streamed to the file, so memory use is constant."""

from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import GifImagePlugin, Image
from stable_baselines3.common.base_class import BaseAlgorithm

from xlvin.env_factory import make_env
from xlvin.errors import InputError, XLVINError, format_missing_extra
from xlvin.evaluation.episodes import FALLBACK_MAX_EPISODE_STEPS, EpisodeResults, has_time_limit, run_episodes
from xlvin.output_files import create_exclusively, validate_output_path

DEFAULT_FRAMES_PER_SECOND = 30  # if the env's metadata has no "render_fps"
MIN_GIF_FRAME_MILLISECONDS = 20  # browsers replace a shorter duration with a much longer one
GIF_TRAILER = b";"

FrameWriter = Generator[None, Image.Image]  # receives each frame through `send`, and finalizes the file on `close`


def validate_video_path(path: Path) -> Path:
    """Check that a video can be written to `path`.

    :param path: A new `.mp4` or `.gif` file in an existing directory.
    :return: `path` with `~` expanded.
    :raises InputError: If `path` exists, has another suffix or has no parent directory, or
        the MP4 encoder is not installed.
    """
    video_path = validate_output_path(path, "video", WRITERS_BY_SUFFIX)
    if video_path.suffix.lower() == ".mp4" and find_spec("imageio_ffmpeg") is None:
        raise InputError(format_missing_extra("An .mp4 video", "imageio-ffmpeg", "video"))
    return video_path


def make_rendering_env(env_id: str, env_kwargs: dict[str, Any], seed: int) -> gym.Env:
    """Create an env with `render_mode="rgb_array"`, and check that it renders a valid frame.

    :param env_id: A Gymnasium id.
    :param env_kwargs: Passed to `gym.make`.
    :param seed: The seed of the reset that precedes the test frame.
    :return: The env, which the caller must close.
    :raises InputError: If the env cannot be created or cannot render.
    """
    with make_env(env_id, env_kwargs) as probe_env:
        if "rgb_array" not in probe_env.metadata.get("render_modes", ()):
            raise InputError(f'{env_id} cannot be recorded: its metadata["render_modes"] has no "rgb_array".')
    env = make_env(env_id, env_kwargs | {"render_mode": "rgb_array"})
    try:
        env.reset(seed=seed)
        _render_frame(env)
    except BaseException:
        env.close()
        raise
    return env


def record_video(
    model: BaseAlgorithm,
    env: gym.Env,
    path: Path,
    seed: int,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
) -> EpisodeResults:
    """Record one episode, with one frame for the reset and one for each step.

    :param model: The agent.
    :param env: An env with `render_mode="rgb_array"`.
    :param path: A new `.mp4` or `.gif` file. It is removed if recording fails.
    :param seed: Passed to `env.reset`.
    :param deterministic: Passed to `model.predict`.
    :param max_episode_steps: Truncate the episode at this length. With None, an env without a time limit is
        truncated at `FALLBACK_MAX_EPISODE_STEPS`.
    :return: The results of the recorded episode.
    :raises InputError: If `path` exists or has another suffix, or `env` cannot render.
    """
    video_path = validate_video_path(path)
    # With no limit, `run_episodes` may step the env to test whether the episode ends, and that would be recorded too.
    if max_episode_steps is None and not has_time_limit(env):
        max_episode_steps = FALLBACK_MAX_EPISODE_STEPS
    frames_per_second = env.metadata.get("render_fps") or DEFAULT_FRAMES_PER_SECOND
    write_frames = WRITERS_BY_SUFFIX[video_path.suffix.lower()]
    with create_exclusively(video_path), closing(write_frames(video_path, frames_per_second)) as writer:
        next(writer)
        return run_episodes(model, [_RecordingWrapper(env, writer)], 1, seed, deterministic, max_episode_steps)


class _RecordingWrapper(gym.Wrapper):
    """Send a rendered frame to `writer` after each reset and each step."""

    def __init__(self, env: gym.Env, writer: FrameWriter) -> None:
        super().__init__(env)
        self.writer = writer

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self.writer.send(_render_frame(self.env))
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.writer.send(_render_frame(self.env))
        return result


def _render_frame(env: gym.Env) -> Image.Image:
    try:
        frame = np.asarray(env.render())
    except Exception as error:  # an env's renderer can raise any exception type
        if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "pygame":
            raise InputError(format_missing_extra("Rendering this env", "pygame", "video")) from error
        raise InputError(f"The env could not render a frame: {type(error).__name__}: {error}") from error
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4) or not frame.size:
        raise InputError(
            "env.render() must return a uint8 array of shape (height, width, 3 or 4), "
            f"got {frame.dtype} of shape {frame.shape}."
        )
    return Image.fromarray(frame).convert("RGB")


def _write_mp4_frames(path: Path, frames_per_second: float) -> FrameWriter:
    """Pipe each received frame to ffmpeg, which encodes it as H.264."""
    import imageio_ffmpeg

    frame = yield
    frame_count = 0
    filename = str(path.absolute())  # ffmpeg could parse a relative path as an option or a protocol
    size = frame.width + frame.width % 2, frame.height + frame.height % 2  # H.264 requires even dimensions
    try:
        encoder = imageio_ffmpeg.write_frames(
            filename, size, fps=frames_per_second, codec="libx264", macro_block_size=2
        )
        with closing(encoder):
            encoder.send(None)
            while True:
                encoder.send(frame.resize(size, Image.Resampling.NEAREST).tobytes())
                frame_count += 1
                frame = yield
    except GeneratorExit:
        # imageio-ffmpeg does not report a failure to finalize the file, as on a full disk, so read the file back.
        try:
            imageio_ffmpeg.count_frames_and_secs(filename)
        except RuntimeError as error:
            raise XLVINError(
                f"ffmpeg could not write {frame_count:,} frames to {path}. Check the free disk space."
            ) from error


def _write_gif_frames(path: Path, frames_per_second: float) -> FrameWriter:
    """Append each received frame to a GIF file. Pillow's `save` would keep all frames in memory."""
    frame = yield
    size = frame.size
    frame_milliseconds = max(1000 / frames_per_second, MIN_GIF_FRAME_MILLISECONDS)
    with path.open("wb") as file:
        file.writelines(GifImagePlugin.getheader(frame.quantize(), info={"loop": 0})[0])
        try:
            while True:
                quantized = frame.resize(size, Image.Resampling.NEAREST).quantize(method=Image.Quantize.MAXCOVERAGE)
                chunks = GifImagePlugin.getdata(quantized, duration=frame_milliseconds, include_color_table=True)
                file.writelines(chunks)
                chunks.clear()  # Pillow keeps the list in a class attribute until the next garbage collection
                frame = yield
        finally:
            file.write(GIF_TRAILER)


WRITERS_BY_SUFFIX = {".mp4": _write_mp4_frames, ".gif": _write_gif_frames}
