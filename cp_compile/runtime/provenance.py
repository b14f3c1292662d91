"""Remembers which graph returned a plain tensor, so that a later graph can tell it where the sequence is."""

from torch.utils.weak import WeakIdKeyDictionary

from cp_compile.comm.state import world_state


class Provenance:
    """An output's key is the stack trace of the line that computes it."""

    def __init__(self) -> None:
        #: The key of each tensor that an unsharded graph has returned.
        self.keys = WeakIdKeyDictionary()
        #: By key, the dimension along which a later graph has sharded it.
        self.sequence_dims: dict[str, int] = {}


def provenance() -> Provenance:
    return world_state().part(Provenance)
