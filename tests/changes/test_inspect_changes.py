import json

from seekloader import DataLoader
from seekloader.tools.cli.main import main
from tests.samplers.natives import NATIVES, loader_around
from tests.support.data import Rows, flat, take


def inspect(tmp_path, capsys, loader, *arguments):
    (path := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    assert main(["inspect", str(path), *arguments]) == 0
    return capsys.readouterr().out


def test_it_shows_open_appended_and_excluded_rows(tmp_path, capsys):
    first = DataLoader(Rows(100), 4, shuffle=True, auto_commit=False)
    steps = take(first, 3)
    first.commit(0)
    first.commit(2, [1])
    loader = DataLoader(Rows(130), 4, shuffle=True)
    loader.load_state_dict(first.state_dict(), appended=True)
    loader.exclude([*range(100, 125), steps[1][0]])
    still_open = [*steps[1][1:], steps[2][0], *steps[2][2:]]

    text = inspect(tmp_path, capsys, loader)
    assert f"open       6 row(s): {' '.join(map(str, still_open))}; they come first" in text
    assert "appended   30 row(s) at epoch 0, position 12" in text
    assert f"excluded   26 row(s): {steps[1][0]} 100 101" in text
    for step in range(8):
        found = json.loads(inspect(tmp_path, capsys, loader, "--json", "--step", str(step)))
        assert found["indices"] == loader.indices_at(step)
    assert (found["open"], len(found["excluded"])) == (still_open, 26)


def test_it_lists_open_positions_if_the_state_tells_their_rows(tmp_path, capsys):
    for name in ("random", "token-budget"):
        loader = loader_around(NATIVES[name](400), 400, auto_commit=False)
        rows = flat(take(loader, 20)[:19])
        loader.commit(19)
        found = json.loads(inspect(tmp_path, capsys, loader, "--json"))
        assert (found["open"], found["open_count"]) == (rows * (name == "random"), len(rows))
    assert f"open       {len(rows)} row(s) that" in inspect(tmp_path, capsys, loader)


def test_it_shows_which_source_of_a_mixture_grew(tmp_path, capsys):
    first, loader = (loader_around(NATIVES["mixture"](size), size) for size in (120, 240))
    take(first, 5)
    loader.load_state_dict(first.state_dict(), appended=True)
    assert "30 row(s) to source 0, after 10 of its samples" in inspect(tmp_path, capsys, loader)


def test_a_long_ramp_takes_few_lines_and_each_of_its_steps_is_found(tmp_path, capsys):
    loader, steps = DataLoader(Rows(200), 1, shuffle=True), []
    for batch in loader:
        steps.append(batch.tolist())
        loader.batch_size = len(steps) % 3 + 1
    text = inspect(tmp_path, capsys, loader, "--step", "50")
    assert text.count("from step") == 16 and f"{len(steps) - 16} more" in text
    assert text.split("\n")[-2].split() == [*map(str, steps[50])]
