"""The exceptions that a user's script may want to catch."""


class ItemError(RuntimeError):
    """An item of a dataset failed to load, and `max_bad_items` allows no more such items."""


class RankError(RuntimeError):
    """Another rank has failed, has not arrived in time, or is at a different point of the program."""
