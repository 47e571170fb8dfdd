"""Folders of PNG and JPEG files, one for each class, with or without split folders above them."""

import contextlib
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile

from jaxreg.data import _labels, _png
from jaxreg.data._dataset import Dataset, Expected, Inputs, Split, hold_out, split_at_random
from jaxreg.data._reading import RULES, Budget, Options, listed, naming, option, warn
from jaxreg.data._sources import IMAGES, UNKNOWN

# As in training_set, seg_train, TestData or val2017.
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(ing|id|idation)?(set|data|images)?(?![a-z])")
_OLD_SPLIT = re.compile(r"^(train|val|test)(ing|id|idation)?$")
_LITTER = ("__macosx", "thumbs.db", "desktop.ini")
_LAYOUT = "Put each image in CLASS/, or each in train/CLASS/, val/CLASS/ or test/CLASS/"
_MAX_SIDE = 64
# Decoding a pixel takes this much: four copies of four bytes to set it on white, or 16-bit colour.
_BYTES, _DEEP_BYTES = 16, 28
_DEEP = ("I;16B", "RGB;16B")
_LUMA = (0.299, 0.587, 0.114)
_GREY = ("1", "L", "LA", "I", "I;16", "I;16B")
# The class of each file of one split.
_Labelled = dict[Path, str]


def load(folder: Path, options: Options) -> Dataset:
    files = _by_split(folder, options)
    options.check_for("images")
    if not (first := files.get("all") or files.get("train")):
        raise ValueError("has no train folder")
    classes = _labels.several(sorted(set(first.values())))
    splits = _splits(files, Expected(_shape(first, options), classes, None, options))
    if set(splits) in ({"all"}, {"train"}):
        (whole,) = splits.values()
        train, val, test = (Split(whole.x, whole.y, rows) for rows in split_at_random(whole.y))
        return Dataset(train, val, test, classes)
    if len(splits) == 2:
        # With train and val alone, val is the only data that the user has set aside.
        splits["test"] = splits.get("test") or splits["val"]
        splits["train"], splits["val"] = hold_out(splits["train"])
    return Dataset(splits["train"], splits["val"], splits["test"], classes)


def labelled(folder: Path, model: Expected) -> dict[str, Split]:
    """The val and test folders, or with no split folders every image as the test split."""
    files = _by_split(folder, model.options)
    if not (files := {k.replace("all", "test"): v for k, v in files.items() if k != "train"}):
        raise ValueError("has no val or test folder")
    return _splits(files, model)


def unlabelled(path: Path, model: Expected) -> Inputs:
    files, root = _files(path), path if path.is_dir() else path.parent
    return Inputs(_decode(files, model), "file", [f.relative_to(root).as_posix() for f in files])


def _walk(path: Path) -> Iterator[Path]:
    """The files at or below `path`, without what operating systems leave there."""
    if not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        if entry.name.lower() not in _LITTER and not entry.name.startswith("."):
            yield from _walk(entry)


def _files(path: Path) -> list[Path]:
    found = list(_walk(path))
    if not (images := [file for file in found if file.suffix.lower() in IMAGES]):
        raise ValueError(UNKNOWN)
    if others := sorted(set(found) - set(images)):
        warn(f"Left out, as not PNG or JPEG: {listed(map(str, others))}.")
    return images


def _by_split(folder: Path, options: Options) -> dict[str, _Labelled]:
    """The files of each split folder, or under "all" if there are none."""
    paths = [(path, path.relative_to(folder).parts) for path in _files(folder)]
    pattern = _SPLIT if options.rules >= 3 else _OLD_SPLIT
    named = {parts[0]: pattern.search(parts[0].lower()) for _, parts in paths}
    # A class may be called train too, but then it holds images and not folders.
    has_splits = any(named[parts[0]] for _, parts in paths if len(parts) > 2)
    is_checked = options.rules == RULES
    if is_checked and not has_splits and all(named.values()):
        raise ValueError(f"has the folders {listed(named)}, which look like splits. {_LAYOUT}")
    splits: dict[str, _Labelled] = {}
    for path, parts in paths:
        split = (match := named[parts[0]]) and match[1] if has_splits else "all"
        if split is None or len(parts) < 2 + has_splits:
            raise ValueError(f"{Path(*parts)} has no class. {_LAYOUT}")
        if is_checked and len(parts) > 2 + has_splits:
            folders = listed(parts[has_splits:-1])
            raise ValueError(f"{Path(*parts)} could have any of {folders} as its class. {_LAYOUT}")
        splits.setdefault(split, {})[path] = unicodedata.normalize("NFC", parts[has_splits])
    return splits


def _splits(files: dict[str, _Labelled], model: Expected) -> dict[str, Split]:
    y = {}
    for split, labels in files.items():
        with naming(split):
            y[split] = _labels.encode(np.array(list(labels.values())), model.classes)
    x = _decode([path for labels in files.values() for path in labels], model)
    parts = zip(y, np.split(x, np.cumsum(list(map(len, y.values())))), strict=False)
    return {name: Split(part, y[name], np.arange(len(part))) for name, part in sorted(parts)[::-1]}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[ImageFile]:
    """Only the header is read here."""
    try:
        # `_decode` has the limit that the user can set.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(_png.without_large_metadata(path), formats=("PNG", "JPEG"))
        with image:
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path}: {str(error).split(',')[0]}. Scale it down") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{path} is not a readable PNG or JPEG ({error}). Remove it") from error


def _shape(paths: Iterable[Path], options: Options) -> tuple[int, ...]:
    """The median upright size, reduced to fit the limit on a side, in colour if any image is."""
    given, sizes, channels = options.image_shape or (), [], 1
    if len(given) not in (0, 2, 3) or tuple(given[2:]) not in ((), (1,), (3,)):
        raise ValueError(
            f"{option('image_shape', given)} must be HEIGHT WIDTH, then perhaps 1 or 3"
        )
    for path in paths:
        with _opened(path) as image:
            # A PNG's own `getexif` would decode it.
            is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes.append(image.size if is_turned and options.rules >= 3 else image.size[::-1])
            channels = channels if image.mode in _GREY else 3
    size = np.median(sizes, axis=0)
    size = np.ceil(size * min(_MAX_SIDE, size.max()) / size.max())
    return (*given, *(*size.astype(int).tolist(), channels)[len(given) :])


def _decode(paths: list[Path], model: Expected) -> np.ndarray:
    """Applies the size limit to the result and the costliest image, before it decodes any."""
    shape, deep, costs = model.input_shape, set(), []
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise ValueError(f"holds images, but the model takes inputs of shape {shape}")
    enough = (2 * max(shape[:2]),) * 2  # A JPEG decodes much faster at a reduced size.
    for path in paths:
        with _opened(path) as image:
            if any(tile[3] in _DEEP for tile in image.tile) and model.options.rules >= 3:
                deep.add(path)
            cause = f"{path} has {image.width}x{image.height} pixels to decode"
            # A progressive JPEG keeps two bytes for each value, at whatever size it is decoded.
            held = 2 * len(image.mode) * math.prod(image.size) * ("progressive" in image.info)
            image.draft(None, enough)
            each = _DEEP_BYTES if path in deep else _BYTES
            costs.append((held + each * math.prod(image.size), cause))
    budget, dtype = Budget(model.options.max_gb), np.dtype(np.float32 if deep else np.uint8)
    budget.add(
        len(paths) * math.prod(shape) * dtype.itemsize, f"has {len(paths)} images of shape {shape}"
    )
    budget.add(*max(costs))
    x = np.empty((len(paths), *shape), dtype)
    for index, path in enumerate(paths):
        with _opened(path) as image:
            image.draft(None, enough)
            clear = _png.transparent_colour(image) if model.options.rules >= 4 else None
            ImageOps.exif_transpose(image, in_place=True)
            if path in deep:
                x[index] = np.atleast_3d(_deep_pixels(image, path, shape, clear))
                continue
            if clear is not None:
                image.info["transparency"] = clear
            x[index] = np.atleast_3d(_pixels(image, shape))
    return x


def _pixels(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """As a viewer shows it: on white where it is transparent."""
    if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def _deep_pixels(
    image: Image.Image, path: Path, shape: tuple[int, ...], clear: _png.Colour | None
) -> np.ndarray:
    """All 16 bits, as fractions on the scale of 8, with white for the colour `clear`."""
    values = np.atleast_3d(np.array(image, np.uint16))
    if image.mode == "RGB":
        # Pillow keeps the high byte of a colour. Told that the other comes first, it keeps that.
        with _opened(path) as low:
            low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
            ImageOps.exif_transpose(low, in_place=True)
            values <<= 8
            values |= np.asarray(low)
    if clear is not None:
        values[(values == clear).all(2)] = 2**16 - 1
    bands = (Image.fromarray(band.astype(np.float32)) for band in values.transpose(2, 0, 1))
    size = shape[1], shape[0]
    x = np.dstack([np.asarray(band.resize(size, Image.Resampling.BILINEAR)) for band in bands])
    return (x @ _LUMA if x.shape[2] > shape[2] else x) / 257
