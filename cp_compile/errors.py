"""What the package raises and warns of."""


class RankMismatchError(RuntimeError):
    """The ranks of a group are not running the same program on the same data."""


class RankFailureError(RuntimeError):
    """Another rank of the group has died, raised or stalled. The group cannot be used again."""


class FallbackError(RuntimeError):
    """Under ``strict=True``, an activation would have been gathered."""


class ShardingWarning(UserWarning):
    """Results are right, but some work or memory is not divided among the ranks."""
