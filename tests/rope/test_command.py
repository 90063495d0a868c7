"""`ruqlm rope`. The expected numbers are those of the RoPE practical that it teaches."""

import re

import numpy as np
import pytest
from matplotlib.image import imread

from ruqlm_hf.rope_lesson import Lesson
from ruqlm_hf.rope_plot import draw


def lines(result):
    assert result.code == 0, result.err
    return [" ".join(line.split()) for line in result.out.splitlines()]


def test_it_prints_the_table_the_turned_query_and_the_scores(cli):
    assert {
        "cos at 2 -0.416 1.000 -0.416 1.000",
        "sin at 1 0.841 0.010 0.841 0.010",
        "turned at 0 1.000 0.500 -0.300 0.800",
        "turned at 2 -0.143 0.484 1.034 0.810",
        "5 3 2 0.127238",
        "100 98 2 0.127238",
        "1 0 1 0.166414",
        "At distance 2 the scores agree: where the two stand does not matter.",
    } <= set(lines(cli("rope")))


def test_other_positions(cli):
    printed = lines(cli("rope", "--positions", "0, 10, 20", "--pairs", "7:6,3:5"))
    assert {"turned at 10 -1.002 0.418 -0.292 0.846", "turned at 20 0.682 0.331 0.791 0.883"} <= set(printed)
    assert printed[-2] == "7 6 1 0.166414" and printed[-1].startswith("3 5 -2 ")


def test_another_theta_changes_the_scores_but_they_still_agree(cli):
    *_, near, far, other, verdict = lines(cli("rope", "--theta", 100))
    assert (near, far, other) == ("5 3 2 0.241555", "100 98 2 0.241555", "1 0 1 0.222548")
    assert "agree" in verdict


def test_two_thetas_break_the_agreement(cli):
    *_, near, far, _, verdict = lines(cli("rope", "--theta", 50, "--key-theta", 10000))
    assert (near, far) == ("5 3 2 0.556740", "100 98 2 0.503798")
    assert "differ by 0.052942" in verdict


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--head-dim 5", "must be even.*not 5.*two at a time"),
        ("--head-dim 1000000000", "at most 1024"),
        ("--theta nan", "theta must be"),
        ("--theta inf", "theta must be"),
        ("--key-theta 0", "theta must be"),
        ("--positions 0;1", "--positions.*such as"),
        ("--positions -1", "from 0 to"),
        ("--pairs 5,3", "--pairs.*such as"),
        ("--plot picture", "must end in .png"),
    ],
)
def test_bad_input_gets_its_reason_and_no_output(cli, arguments, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("rope", *arguments.split())
    assert result.code and re.fullmatch(f"error: .*{reason}.*\n", result.err)
    assert not result.out and not list(tmp_path.iterdir())


def test_the_picture_is_written_and_replaced_only_with_force(cli, tmp_path):
    file = tmp_path / "rope.PNG"
    file.write_text("mine")
    assert "--force" in cli("rope", "--plot", file).err and file.read_text() == "mine"
    assert cli("rope", "--plot", file, "--force", "--head-dim", 2, "--positions", 3).code == 0
    assert imread(file, "png").shape[:2] == (700, 1100)


@pytest.mark.parametrize(("key_theta", "agree"), [(None, True), (50, False)])
def test_the_picture_shows_the_printed_numbers(key_theta, agree):
    fast, _, scores, _ = draw(Lesson(key_theta=key_theta)).axes
    assert fast.lines[2].get_xydata()[1] == pytest.approx([-0.143, 1.034], abs=1e-3)
    near, far = (line.get_ydata() for line in scores.lines)
    assert near[1:3] == pytest.approx([0.166414, 0.127238], abs=1e-6)
    assert np.allclose(near, far) == agree
