"""Bringing inputs, as people save them, to channels-last images, sequences or flat features."""

import math

import numpy as np

from jaxreg.data._options import Options, option
from jaxreg.data._reading import Unread

_MAX_CHANNELS = 4


def example_shape(x: Unread, options: Options) -> tuple[int, ...]:
    """The shape that `arrange` will give each example, from the header alone."""
    if x.dtype.kind not in "biuf":
        raise ValueError(f"has dtype {x.dtype}, but inputs must be real numbers")
    if not x.shape or 0 in x.shape:
        raise ValueError(f"has shape {x.shape}, and so no examples")
    return arrange(np.broadcast_to(np.uint8(0), x.shape), options).shape[1:]


def arrange(x: np.ndarray, options: Options) -> np.ndarray:
    """A view of `x`: (N, height, width, channels), (N, steps, features) or (N, features)."""
    channels, image_shape = options.channels, options.image_shape
    if options.sequences:
        if x.ndim not in (2, 3) or image_shape:
            raise ValueError(
                f"has shape {x.shape}, but {option('sequences', True)} needs (examples, steps) or "
                f"(examples, steps, features), and no {option('image_shape')}"
            )
        return x if x.ndim == 3 else x[..., None]
    if image_shape:
        if len(image_shape) not in (2, 3) or math.prod(image_shape) != x[0].size:
            raise ValueError(
                f"has examples of shape {x.shape[1:]}, which "
                f"{option('image_shape', image_shape)} does not fit. Give two or three sizes"
            )
        x = x.reshape(len(x), *image_shape)
    if x.ndim in (1, 3):
        return x[..., None]
    if x.ndim == 2:
        return x
    if x.ndim > 4:
        raise ValueError(f"has shape {x.shape}. If these are images, give {option('image_shape')}")
    if channels == "auto":
        first, last = x.shape[1] <= _MAX_CHANNELS, x.shape[3] <= _MAX_CHANNELS
        if first == last:
            raise ValueError(
                f"has shape {x.shape}, where the channels could be first or last. "
                f"Pass {option('channels', 'first')} or {option('channels', 'last')}"
            )
        channels = "first" if first else "last"
    return x.transpose(0, 2, 3, 1) if channels == "first" else x


def check_finite(x: np.ndarray) -> None:
    # min and max pass a NaN on, and need no array of the data's size.
    limit = float(np.finfo(np.float32).max)
    if x.dtype.kind == "f" and not -limit <= float(x.min()) <= float(x.max()) <= limit:
        row = next(i for i, row in enumerate(x) if not (np.abs(row, dtype=float) <= limit).all())
        raise ValueError(f"has a NaN or infinite value in example {row}. Fill or remove it")
