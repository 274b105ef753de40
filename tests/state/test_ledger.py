"""The ledger moves in one step, and its progress follows the epoch rules."""

import copy

import pytest

from seekloader import DataWarning, StateError
from seekloader.orders.dealing import Layout, Step
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo, Ledger

LAYOUT = Layout(4)
FIRST = BatchInfo(0, 0, range(4), 0, range(4), Step(0, 4, False), LAYOUT, False)


def after(progress, steps, length=16):
    for _ in range(steps):
        stop = progress.cursor.position + 4
        progress = progress.handed(Step(stop - 4, stop, stop == length), LAYOUT)
    return progress


def test_an_offer_counts_from_the_moment_that_it_is_taken():
    ledger = Ledger()
    before = ledger.entry
    tray = ledger.offer(["batch"], FIRST, "readers")
    assert ledger.entry is before and ledger.untaken
    assert copy.deepcopy(ledger).entry == before and not copy.deepcopy(ledger).untaken
    assert tray.pop() == "batch"
    assert ledger.entry == (after(before.progress, 1), "readers", FIRST, None)
    assert not ledger.untaken


def test_a_later_entry_withdraws_an_offer():
    ledger = Ledger()
    tray = ledger.offer(["batch"], FIRST)
    ledger.interrupt()
    tray.pop()
    assert ledger.progress.place == Place()


@pytest.mark.parametrize(("trained", "readers"), [(False, "before"), (True, "after")])
def test_the_readers_go_back_with_a_peek(trained, readers):
    ledger = Ledger()
    ledger.begin()
    ledger.start_readers("before")
    ledger.offer(["batch"], FIRST, "after").pop()
    if trained:
        ledger.count_as_trained()
    ledger.end(finished=False)
    assert ledger.entry.readers_at(ledger.progress.place) == readers
    ledger.begin()
    assert ledger.entry.readers == readers


@pytest.mark.parametrize(
    ("steps", "saved", "upcoming"), [(1, (0, 0), (0, 0)), (2, (0, 8), (1, 0)), (4, (1, 0), (1, 0))]
)
def test_a_dropped_pass_is_saved_where_it_stands_and_followed_by_the_rules(steps, saved, upcoming):
    progress = after(Ledger().progress.begun(), steps).closed(finished=False)
    assert (progress.place[:2], progress.place_of_next_pass[:2]) == (saved, upcoming)
    assert progress.begun().cursor == progress.place_of_next_pass
    assert progress.interrupted().place_of_next_pass == progress.trained().place == progress.cursor


def test_only_a_move_or_an_error_makes_plans_stale():
    progress = Ledger().progress.begun()
    assert after(progress, 4).begun().named(1).version == progress.version
    for moved in (progress.sought(0, 4), progress.restored(Place()), progress.interrupted()):
        assert moved.version > progress.version


def test_a_restored_place_is_guarded_against_set_epoch():
    midway, between = (Ledger().progress.restored(Place(2, position, 9)) for position in (8, 0))
    assert [midway.named(epoch).place_of_next_pass[:2] for epoch in (2, 3)] == [(2, 8), (3, 0)]
    assert not between.named(1).begun().open and between.named(2).begun().open
    with pytest.raises(StateError, match="throw away"):
        midway.named(1)


def test_each_cause_is_told_once():
    notices = Ledger().notices
    with pytest.warns(DataWarning) as told:
        for cause in "aba":
            notices.warn_once(cause, cause)
    assert [str(warning.message) for warning in told] == ["a", "b"]
    assert {warning.filename for warning in told} == {__file__}
