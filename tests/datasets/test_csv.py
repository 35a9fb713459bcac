"""CSV files: dialects, column names, episodes and error positions."""

from dataclasses import asdict

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from xlvin.datasets.readers import LogColumns, read_transitions
from xlvin.errors import InputError

SCALAR = spaces.Box(-np.inf, np.inf, (1,))
VECTOR = spaces.Box(-np.inf, np.inf, (2,))
ACTION = spaces.Box(0, 1, (1,))
LOG = """\
episode,obs_0,obs_1,action,reward,terminated
1,20.5,3,0.5,-1.5,false
1,21.25,4,0.25,-0.5,true
2,19.5,5,0.75,-2.5,false
2,20.75,6,,,
"""
SEMICOLON_LOG = LOG.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log.csv"

    def read_text(text, observation_space=VECTOR, action_space=ACTION, **columns):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_transitions(path, observation_space, action_space, LogColumns(**columns))

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        SEMICOLON_LOG,
        "sep=;\n" + SEMICOLON_LOG,
        "Tank 3, line 2, March;;;;;\n;;;;;\n" + SEMICOLON_LOG,
        "Tank 3, line 2, March\n\n" + LOG,
        "\ufeff" + LOG.upper().replace("\n", "\r\n"),
        "# " + LOG,
        LOG.replace(",", ";"),
        LOG.replace(",", "\t").replace(".", ","),
        LOG.replace(",", " , "),
        LOG.replace("\n", ",\n\n,,,\n"),
        LOG.replace("\n", ',"two\nlines"\n'),
        LOG.replace("obs_0,obs_1", "State[1],State[2]").replace("terminated", "done"),
        LOG.replace("obs_", "observation.").replace(",,,", ",NA,NaN,0"),
    ],
)
def test_dialects_give_the_same_arrays(read_text, text):
    result = read_text(text)
    assert result.observations.tolist() == [[20.5, 3], [21.25, 4], [19.5, 5]]
    assert result.next_observations.tolist() == [[21.25, 4], [21.25, 4], [20.75, 6]]
    assert result.actions.tolist() == [[0.5], [0.25], [0.75]]
    assert result.rewards.tolist() == [-1.5, -0.5, -2.5]
    assert result.terminated.tolist() == [False, True, False]
    assert result.truncated.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + LOG.replace("\n2,19.5,5", "\n\n2,19.5,nan"), "line 7, column 'obs_1': .* NaN"),
        (LOG.replace("20.75", "inf"), "line 5, column 'obs_0': .* inf"),
        (LOG.replace("0.25", "1.25"), "line 3, column 'action': expected an action from 0.0 to 1.0, got 1.25"),
        (LOG.replace("0.5,-1.5", ","), "line 2, column 'action': .* empty"),
        (LOG.replace("-0.5", "5 kW"), "line 3, column 'reward': .* '5 kW'"),
        (LOG.replace("true", "2"), "line 3, column 'terminated'"),
        (LOG.replace("\n2,19.5", "\n,19.5"), "line 4, column 'episode': the id is empty"),
        (LOG.replace("21.25,", ""), "line 3: expected 6 cells"),
        (LOG.replace("21.25", "21,25"), "line 3: expected 6 cells"),
        (LOG.replace(".", ","), "decimal commas"),
        (LOG.replace("true", '"true'), "line 3: .* unclosed quote"),
        (LOG.replace(",4,", ',"4,000",'), "line 3, column 'obs_1': '4,000' has ','"),
        (SEMICOLON_LOG.replace(";4;", ";4.000;"), r"line 3, column 'obs_1': '4.000' has '\.'"),
        ("obs0\tobs1\taction\treward\n1,234\t1\t0\t0\n5\t1\t0\t0\n", "line 2, column 'obs0': '1,234' is ambiguous"),
        (LOG.encode("utf-16"), "not UTF-8"),
        ("", "does not start with a table"),
        (LOG.partition("\n")[0], "no rows"),
        (LOG.partition("\n")[2], "line 1: expected a header"),
        ("obs_0,obs_1,action,reward\n1,2,0,0\n", "1 row but no transition"),
        (LOG.replace("action", "valve"), "Pass the names as action_columns. The columns are 'episode', 'obs_0'"),
        (LOG.replace("obs_1", "obs_2"), "consecutive indices"),
        (LOG.replace("obs_1", "state_1"), "share one name"),
        (LOG.replace("obs_1", "obs_level"), "'obs_level' may belong to observation_columns"),
        (LOG.replace("obs_1", "level"), "observations must have 2 values per row, but got 1"),
        (LOG.replace("episode", "Run"), r"'Run' may belong to episode_column.* episode_column=\(\)"),
        (LOG.replace("terminated", "is_terminal"), "may belong to terminated_column"),
    ],
)
def test_invalid_file_is_reported_with_its_cause(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


def test_unknown_column_is_reported_with_close_matches(read_text):
    with pytest.raises(InputError, match=r"no column 'rewrd' \(close matches: 'reward'"):
        read_text(LOG, reward_column="rewrd")


def test_empty_tuple_ignores_a_column(read_text):
    assert len(read_text("run,obs,action,reward\n1,0,0,0\n2,1,0,0\n", SCALAR, episode_column=()).rewards) == 1


def test_indexed_columns_are_in_numeric_order(read_text):
    indices = sorted(map(str, range(12)))
    text = ",".join(f"obs{index}" for index in indices) + ",action,reward\n" + (",".join(indices) + ",0,0\n") * 2
    assert read_text(text, spaces.Box(0, 20, (12,))).observations.tolist() == [list(range(12))]


def test_next_columns_follow_the_order_of_the_given_observation_columns(read_text):
    result = read_text("a,b,next_a,next_b,action,reward\n1,2,3,4,0,0\n", observation_columns=["B", "A"])
    assert (result.observations.tolist(), result.next_observations.tolist()) == ([[2, 1]], [[4, 3]])


@pytest.mark.parametrize("names", [None, ["obs.mode", "goal_0", "goal_1"]])
def test_dict_observation_columns_are_matched_by_key(read_text, names):
    space = spaces.Dict(goal=VECTOR, mode=spaces.Discrete(2))
    text = "obs.mode,goal_0,goal_1,action,reward\n1,2,3,0,0\n0,4,5,0,0\n"
    result = read_text(text, space, observation_columns=names)
    np.testing.assert_equal(result.next_observations, {"goal": [[4, 5]], "mode": [0]})
    with pytest.raises(InputError, match=r"line 3, column 'obs\.mode': expected an integer"):
        read_text(text.replace("\n0,", "\n7,"), space, observation_columns=names)


@pytest.mark.parametrize(("flag", "values"), [("truncated", (0, 1)), ("terminated", (1, 0))])
def test_done_column_completes_the_other_flag(read_text, flag, values):
    result = read_text(f"obs,next_obs,action,reward,done,{flag}\n0,1,0,0,1,{values[0]}\n0,1,0,0,1,{values[1]}", SCALAR)
    assert (result.terminated.tolist(), result.truncated.tolist()) == ([True, False], [False, True])


def test_action_masks_are_read_and_checked_against_actions(read_text):
    text = "obs,action,reward,action_mask_0,action_mask_1\n0,0,0,1,0\n1,1,0,0,1\n2,,,,\n"
    result = read_text(text, SCALAR, spaces.Discrete(2))
    assert result.action_masks.tolist() == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match=r"line 3, column 'action': .* mask allows"):
        read_text(text.replace("1,1,0,0,1", "1,0,0,0,1"), SCALAR, spaces.Discrete(2))


@given(
    episodes=st.lists(
        st.tuples(st.integers(2, 4), st.booleans(), st.sampled_from([None, 0, 1])), min_size=1, max_size=4
    ),
    has_ids=st.booleans(),
    random=st.randoms(),
)
def test_episodes_are_recovered_from_interleaved_ids_or_from_flags(read_text, episodes, has_ids, random):
    """`flag_offset` is None without a final observation row, and otherwise 1 if the flag is on that row."""
    lines_by_episode, expected_by_episode = [], []
    for episode, (step_count, is_terminated, flag_offset) in enumerate(episodes):
        first, has_final_row = 10 * episode, flag_offset is not None
        lines = []
        for step in range(step_count + has_final_row):
            is_flagged = step == step_count - 1 + (flag_offset or 0)
            cells = f"0,{step}" if step < step_count else ","
            flags = f"{is_flagged and is_terminated},{is_flagged and not is_terminated}"
            lines.append(f"run {episode},{first + step},{cells},{flags}")
        lines_by_episode.append(lines)
        count = step_count - (not has_final_row and not is_terminated)
        expected_by_episode.append(
            [
                (
                    first + step,
                    first + min(step + 1, len(lines) - 1),
                    step,
                    is_last and is_terminated,
                    is_last and not is_terminated,
                )
                for step in range(count)
                for is_last in [step == count - 1]
            ]
        )
    order = [episode for episode, lines in enumerate(lines_by_episode) for _ in lines]
    if has_ids:
        random.shuffle(order)
    header = f"{'episode' if has_ids else 'note'},obs,action,reward,terminated,truncated"
    result = asdict(read_text("\n".join([header, *(lines_by_episode[episode].pop(0) for episode in order)]), SCALAR))
    fields = ("observations", "next_observations", "rewards", "terminated", "truncated")
    actual = list(zip(*(result[field].ravel().tolist() for field in fields), strict=True))
    assert actual == [row for episode in dict.fromkeys(order) for row in expected_by_episode[episode]]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5), st.booleans())
def test_floats_are_parsed_exactly(read_text, rewards, has_decimal_commas):
    text = "obs,next_obs,action,reward\n" + "".join(f"0,0,0,{reward!r}\n" for reward in rewards)
    if has_decimal_commas:
        text = text.replace(",", ";").replace(".", ",")
    assert read_text(text, SCALAR).rewards.tolist() == rewards
