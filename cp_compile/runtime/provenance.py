"""Remembers where a graph's inputs came from: which graph returned a plain tensor, and what eager code sharded."""

import collections

from torch.utils.weak import WeakIdKeyDictionary

from cp_compile.comm.state import world_state


class Provenance:
    """An output's key is the stack trace of the line that computes it."""

    def __init__(self) -> None:
        #: The key of each tensor that an unsharded graph has returned.
        self.keys = WeakIdKeyDictionary()
        #: By key, the dimension along which a later graph has sharded it.
        self.sequence_dims: dict[str, int] = {}
        #: The numbers in autograd's record of the latest eager attention calls that were sharded.
        self.sharded_attention: collections.deque[int] = collections.deque(maxlen=4096)


def provenance() -> Provenance:
    return world_state().part(Provenance)
