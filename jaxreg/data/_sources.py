"""From a name or a path to a checked `Dataset`, or to new data for a trained model."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from jaxreg.data import _arrays
from jaxreg.data._dataset import Dataset, Expected, Inputs, Split
from jaxreg.data._reading import Budget, Channels, Decimal, Options, Task, naming, option

_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
_CIFAR = "https://www.cs.toronto.edu/~kriz/"
# The data set of each file that can be downloaded, its address and its SHA-256.
DOWNLOADS = [
    ("fashion-mnist", _FASHION, "train-images-idx3-ubyte.gz", "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
    ("fashion-mnist", _FASHION, "train-labels-idx1-ubyte.gz", "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
    ("fashion-mnist", _FASHION, "t10k-images-idx3-ubyte.gz", "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
    ("fashion-mnist", _FASHION, "t10k-labels-idx1-ubyte.gz", "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
    ("cifar10", _CIFAR, "cifar-10-binary.tar.gz", "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),
    ("cifar100", _CIFAR, "cifar-100-binary.tar.gz", "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"),
]  # fmt: skip
NAMED = ("digits", "fashion-mnist", "cifar10", "cifar100")
_TABLES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz", ".parquet", ".pq")
IMAGES = (".png", ".jpg", ".jpeg")
UNKNOWN = (
    "not a .csv, .parquet or .npz file, a folder of PNG or JPEG images, a folder of IDX files "
    "such as train-images-idx3-ubyte.gz, or an archive or folder of CIFAR's binary version"
)
Source = str | os.PathLike[str]


def load(
    source: Source,
    *,
    channels: Channels = "auto",
    image_shape: tuple[int, ...] | None = None,
    max_gb: float = 8.0,
    sequences: bool = False,
    task: Task = "auto",
    target: str | None = None,
    time: str | None = None,
    window: int | None = None,
    val_from: str | None = None,
    test_from: str | None = None,
    features: Sequence[str] = (),
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    delimiter: str | None = None,
    decimal: Decimal = "auto",
    date_format: str = "auto",
    encoding: str = "utf-8",
) -> Dataset:
    """Reads a data set, and makes the splits that it lacks.

    Without a validation split, a tenth of training is held out, up to 5,000. Data with no splits
    at all gives a fifth to test and a tenth to validation. Tables and image folders need the
    `files` extra.

    Args:
      source: `"digits"`, `"fashion-mnist"`, `"cifar10"` or `"cifar100"`, or the path of a CSV,
        Parquet or `.npz` file, a folder with a folder of images for each class, a folder of IDX
        files, or a CIFAR archive or folder.
      channels: Where the channel axis of images is. `"auto"` takes the only one of size 1 to 4.
      image_shape: The shape to give each example, for images that were saved flat or as files.
      max_gb: The most that the arrays may take in memory.
      sequences: Whether arrays hold `(examples, steps, features)`, with the examples in order of
        time. Validation is then the end of training.
      task: Whether the labels are classes or quantities. `"auto"` decides from their values.
      target: The column of a table to predict.
      time: The column that orders the rows of a table, for a forecast.
      window: The number of rows from which the next row's target is forecast.
      val_from: The time at which validation starts, such as `"2012-01-01"`.
      test_from: The time at which the test split starts.
      features: The only columns to use as inputs. By default all are.
      ignore: Columns not to use as inputs.
      categorical: Columns whose values are categories, whatever they look like.
      delimiter: What separates the cells of a CSV file, if it is not detected.
      decimal: The decimal mark, for a file that leaves it open.
      date_format: The spelling of the dates, such as `"%d/%m/%Y"`, for a file that leaves it open,
        or `"number"` for times that only look like dates.
      encoding: The encoding of a CSV file, such as `"windows-1252"` or `"utf-16"`.

    Returns:
      The training, validation and test splits.

    Raises:
      ValueError: If a file is damaged or ambiguous. The message names it and the cause.

    Example:
      >>> from jaxreg.data import load
      >>> x, y = load("digits").train.take(slice(32))
      >>> x.shape, y.shape
      ((32, 8, 8, 1), (32,))
    """
    options = Options(
        channels=channels,
        image_shape=image_shape,
        max_gb=max_gb,
        sequences=sequences,
        task=task,
        target=target,
        time=time,
        window=window,
        val_from=None if val_from is None else str(val_from),
        test_from=None if test_from is None else str(test_from),
        features=_names(features),
        ignore=_names(ignore),
        categorical=_names(categorical),
        delimiter=delimiter,
        decimal=decimal,
        date_format=date_format,
        encoding=encoding,
    )
    return read(source, options)


def _names(columns: Sequence[str]) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(columns)


def read(source: Source, options: Options) -> Dataset:
    with _found(source, options) as (reader, found):
        return reader.load(found, options)


def labelled(model: Expected, source: Source) -> dict[str, Split]:
    """The splits of other data that a trained model can be scored on."""
    with _found(source, model.options) as (reader, found):
        return reader.labelled(found, model)


def unlabelled(model: Expected, source: Source) -> Inputs:
    with _found(source, model.options) as (reader, found):
        return reader.unlabelled(found, model)


def count_cells(source: Source, options: Options) -> int:
    """The size of a table, with the columns that are not used."""
    with _found(source, options) as (reader, found):
        return reader.count_cells(found, options)


@contextlib.contextmanager
def _found(source: Source, options: Options) -> Iterator[tuple[ModuleType, _arrays.Scanned | Path]]:
    """The module that reads the source, and what to give it. Errors inside name the source."""
    path = _fetch(str(source)) if source in NAMED[1:] else Path(source).expanduser()
    with naming(source):
        if source == "digits":
            yield _arrays, _arrays.digits()
        elif not path.exists():
            raise ValueError(f"no such file or folder, and not one of {', '.join(NAMED)}")
        elif scanned := _arrays.scan(path, Budget(options.max_gb)):
            yield _arrays, scanned
        elif path.is_file() and path.name.lower().endswith(_TABLES):
            yield _with_extra("_tables"), path
        elif path.is_dir() or path.suffix.lower() in IMAGES:
            yield _with_extra("_images"), path
        else:
            raise ValueError(UNKNOWN)


def _with_extra(reader: str) -> ModuleType:
    try:
        return importlib.import_module(f"jaxreg.data.{reader}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "To read tables or images, install jaxreg's files extra: pip install duckdb pillow"
        ) from error


def _fetch(name: str) -> Path:
    """The archive, or the folder of files. `JAXREG_CACHE` moves the cache."""
    import pooch  # Only a download needs it.

    files = [rest for of, *rest in DOWNLOADS if of == name]
    folder = Path(os.environ.get("JAXREG_CACHE") or pooch.os_cache("jaxreg")) / name
    for url, file, checksum in files:
        try:
            path = pooch.retrieve(url + file, f"sha256:{checksum}", fname=file, path=folder)
        except ValueError as error:
            raise ValueError(f"{url}{file} failed its checksum, and was discarded") from error
        except OSError as error:
            raise OSError(
                f"Could not download {url}{file} to {folder} ({type(error).__name__}). "
                f"Fetch the files another way, and pass their folder as {option('source')}"
            ) from error
    return Path(path) if len(files) == 1 else folder
