"""Named bytes that workers leave with a run, and that go into its checkpoints. The ps does not read them."""

import numpy as np

from psserver import limits
from psserver.errors import InputError
from psserver.tensors.layout import Array

OPTIMIZER = "optimizer"  # a worker's slots, for the workers that join later
SQUARES = "squares"  # begins the name of an owner's second moments


def unedited(epoch: int, position: int) -> str:
    """Names a tensor as the merge before this epoch left it, while the chief's decision is yet to follow its edit."""
    return f"unedited {epoch} {position}"


class Attachments(dict[str, Array]):
    def put(self, name: str, data: Array) -> None:
        if not 0 < len(name) <= limits.NAME_CHARACTERS:
            raise InputError(f"an attachment's name has 1 to {limits.NAME_CHARACTERS} characters")
        if name not in self and len(self) >= limits.ATTACHMENTS:
            raise InputError(f"a job has at most {limits.ATTACHMENTS:,} attachments")
        self[name] = data.view(np.uint8)

    def only(self, names: list[str]) -> "Attachments":
        """Picks these, and the optimizers'."""
        return Attachments({k: v for k, v in self.items() if k in names or k.startswith((OPTIMIZER, SQUARES))})
