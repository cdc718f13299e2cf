import copy

from fusewright.core.recent import Recent


def test_the_entry_that_was_kept_or_used_longest_ago_makes_room():
    recent = Recent(2)
    assert [recent.keep(key, key.upper()) for key in "ab"] == ["A", "B"]
    assert (recent.use("a"), recent.use("c")) == ("A", None)
    recent.keep("c", "C")
    assert recent.entries() == ["A", "C"]


def test_a_copy_has_the_same_bound():
    assert copy.deepcopy(Recent(5)).most == 5
