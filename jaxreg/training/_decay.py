"""Which parameters weight decay should reach."""

import re
from collections.abc import Collection
from typing import TypeVar

import jax
import numpy as np

from jaxreg.training import _names

Tree = TypeVar("Tree")

_VECTOR = re.compile(r"\b(bias(es)?|offset|beta|scale|gamma|gain|layerscale)\b|^b\b")
_NORM = re.compile(r"norm\b|\b(ln|bn)\b")


def decay_mask(params: Tree, *, spare: str | Collection[str] = ()) -> Tree:
    """True for the weights to decay, and False for biases, norms and layer scales.

    The usual test, `ndim > 1`, fails on a stack of layers, whose biases have a layer axis. So a
    parameter is also spared for its name:

    - a word of it is `bias`, `offset`, `beta`, `scale`, `gamma` or `gain`, or the first is `b`, as
      in `out_bias`, `gamma_1` and `b2`;
    - a word of it is `ln` or `bn`, or ends in `norm`, as in `attn_norm`. For a parameter called
      `weight`, `w` or `g`, the name of the module that holds it counts too.

    Args:
      params: The parameters of an NNX or Linen model, or any other pytree of arrays.
      spare: More names to spare, such as `"positions"`. A module's name spares all that it holds.

    Returns:
      A bool in place of each array. Optax takes this, or the function itself, as `mask`.

    Example:
      >>> import numpy as np, optax
      >>> from jaxreg.training import decay_mask
      >>> stacked = {"kernel": np.ones((12, 8, 8)), "bias": np.ones((12, 8))}
      >>> decay_mask(stacked)
      {'bias': False, 'kernel': True}
      >>> optimizer = optax.adamw(1e-3, weight_decay=0.05, mask=decay_mask)

    References:
      He et al., 2019. Bag of Tricks for Image Classification with Convolutional Neural Networks.
      https://arxiv.org/abs/1812.01187
    """
    spared = _names.selected("spare", spare, params)

    def decays(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
        *_, module, name = "", "", *map(_words, _names.of(path))
        is_norm = _NORM.search(module if name in ("weight", "w", "g") else name)
        return np.ndim(leaf) > 1 and not (_VECTOR.search(name) or is_norm or path in spared)

    return jax.tree.map_with_path(decays, params)


def _words(name: str) -> str:
    """`LayerNorm_0` becomes `layer norm`."""
    return " ".join(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
