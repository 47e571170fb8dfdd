"""Writing and reading one step folder with Orbax, which takes a while to import."""

import glob

import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import NamedSharding

from jaxreg._core.types import PyTree
from jaxreg.training import _steps


class _Handler(ocp.CompositeCheckpointHandler):
    def finalize(self, directory: epath.Path) -> None:
        # Orbax calls this in process 0, after all have written and before the folder appears.
        super().finalize(directory)
        _steps.write_checksums(directory)


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
class _Items(ocp.args.Composite):
    pass


class Store:
    """Every process must call `write` and `read` together."""

    def __init__(self, directory: epath.Path) -> None:
        # Orbax merges its OCDBT parts through a glob. With a bracket in the path it finds none,
        # and writes a checkpoint that cannot be read.
        path = str(directory)
        self._arrays = ocp.PyTreeCheckpointHandler(use_ocdbt=glob.escape(path) == path)
        self._reader = ocp.Checkpointer(self._arrays)
        self._writer = ocp.Checkpointer(
            _Handler(state=self._arrays, info=ocp.JsonCheckpointHandler())
        )

    def write(self, folder: epath.Path, arrays: dict[str, PyTree], header: _steps.Json) -> None:
        items = _Items(state=ocp.args.PyTreeSave(arrays), info=ocp.args.JsonSave(header))
        # In a bucket, a save that was killed leaves files under the final name.
        self._writer.save(folder, args=items, force=True)

    def shapes(self, folder: epath.Path) -> dict[str, tuple[int, ...]]:
        return {name: a.shape for name, a in self._arrays.metadata(folder / "state").items()}

    def read(self, folder: epath.Path, wanted: dict[str, PyTree]) -> dict[str, PyTree]:
        """Arrays that are wanted on a mesh are read straight onto it, and the others into NumPy."""
        how = {
            name: ocp.ArrayRestoreArgs(sharding=leaf.sharding)
            if isinstance(getattr(leaf, "sharding", None), NamedSharding)
            else ocp.RestoreArgs(restore_type=np.ndarray)
            for name, leaf in wanted.items()
        }
        args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        return self._reader.restore(folder / "state", args=args)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
