"""Parsing Moving AI `.map` files."""

from pathlib import Path

import gymnasium as gym
import pytest

from xlvin.envs.moving_ai import read_map
from xlvin.errors import InputError

ARENA_MAP_PATH = Path(__file__).parents[3] / "shared" / "maps" / "arena.map"
MAP_TEXT = "type octile\nheight 2\nwidth 4\nmap\n.GS@\nOTW.\n"


@pytest.mark.parametrize(
    "text",
    [
        MAP_TEXT,
        MAP_TEXT.strip(),
        "\ufeff" + MAP_TEXT,
        *(MAP_TEXT.replace("\n", line_ending) for line_ending in ("\r\n", "\r", " \t\n", "\n\n")),
    ],
)
def test_read_map_ignores_bom_line_endings_and_whitespace(text, tmp_path):
    (tmp_path / "a.map").write_bytes(text.encode())
    assert read_map(tmp_path / "a.map").astype(int).tolist() == [[0, 0, 0, 1], [1, 1, 1, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: expected 'type octile'"),
        (MAP_TEXT.replace("2", "two"), "line 2: expected 'height N'"),
        (MAP_TEXT.replace("4", "4000"), "line 3: height and width must be .*, got 4,000"),
        (MAP_TEXT.replace("map\n", ""), "line 4: expected 'map'"),
        (MAP_TEXT.replace("S", "x"), "line 5: column 3 is 'x'"),
        (MAP_TEXT.replace("W", ""), "line 6: the row has 3 cells"),
        (MAP_TEXT.replace("OTW.\n", ""), "line 6: the map has 1 rows"),
        (MAP_TEXT + "\n....", "line 8: the map has 3 rows"),
        ("." * 5_000_000, "too large"),
    ],
    ids=lambda text: text[-24:],
)
def test_malformed_map_raises_input_error_with_line_number(text, message, tmp_path):
    (tmp_path / "a.map").write_text(text)
    with pytest.raises(InputError, match=message):
        gym.make("xlvin/Maze-v0", map_file=tmp_path / "a.map")


def test_missing_map_file_raises_input_error_with_path(tmp_path):
    with pytest.raises(InputError, match=r"missing\.map: No such file"):
        read_map(tmp_path / "missing.map")


@pytest.mark.skipif(not ARENA_MAP_PATH.exists(), reason=f"{ARENA_MAP_PATH} does not exist")
def test_optimal_costs_match_published_scenario_file():
    env = gym.make("xlvin/Maze-v0", map_file=ARENA_MAP_PATH, moves=8)
    for line in ARENA_MAP_PATH.with_suffix(".map.scen").read_text().splitlines()[1:]:
        *coordinates, expected_cost = line.split()[4:]
        start_column, start_row, goal_column, goal_row = map(int, coordinates)
        info = env.reset(options={"start": (start_row, start_column), "goal": (goal_row, goal_column)})[1]
        assert info["optimal_cost"] == pytest.approx(float(expected_cost), abs=1e-3)
