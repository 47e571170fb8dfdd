"""What a gate tells `skip_report` about itself, through a named scope that survives compilation."""

import contextlib
import re
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

_MARK = re.compile(r"jaxreg_(\w+)(?:\[([^\]]*)\])?")
# The kinds that stand around a gate's arms.
GATES = {
    "skip_batch",
    "mask_batch",
    "spare_step",
    "skip_rows",
    "mask_rows",
    "subset",
    "given_subset",
}

# Inside `with nothing_dropped(True)`, every gate keeps everything and runs as ungated code. It is
# part of `jit`'s cache key.
nothing_dropped = jax.make_user_context(False)


class Mark(NamedTuple):
    kind: str
    facts: dict[str, tuple[float, ...]]


def mark(kind: str, **facts: ArrayLike | None) -> contextlib.AbstractContextManager[None]:
    """A scope such as `jaxreg_skip_batch[arms=0.25;0.75]`. A fact that is None is left out."""
    spelt = (
        f"{name}={';'.join(f'{number:.9g}' for number in np.ravel(value))}"
        for name, value in facts.items()
        if value is not None
    )
    return jax.named_scope(f"jaxreg_{kind}[{','.join(spelt)}]")


def read_marks(scope: str) -> list[Mark]:
    """Those in a name stack, from the outermost."""
    marks = []
    for kind, facts in _MARK.findall(scope):
        pairs = re.findall(r"(\w+)=([^,]+)", facts)
        marks.append(Mark(kind, {name: tuple(map(float, v.split(";"))) for name, v in pairs}))
    return marks
