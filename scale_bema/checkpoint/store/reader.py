"""Opening a store, for any layout of the ranks that read it."""

import weakref
from functools import partial
from pathlib import Path

from scale_bema.checkpoint import checksummed_json, damage
from scale_bema.checkpoint.store.index import MANIFEST, VERSION, Index
from scale_bema.checkpoint.store.index_v1 import IndexV1
from scale_bema.checkpoint.store.open_files import OpenFiles
from scale_bema.checkpoint.store.stored_box import StoredBox
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import LazyShard, Shard

_INDEXES: dict[int, type[Index | IndexV1]] = {1: IndexV1, 2: Index}


class Store:
    """A written store, opened by one rank. No method makes a collective call.

    Its files stay open for as long as something from `pieces` or `whole` is referred to.
    """

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self._alone = ranks.world_size() == 1
        manifest, _ = checksummed_json.read(folder / MANIFEST)
        with damage.parsing(folder):
            if manifest["format"] != kind:
                raise CheckpointError(f"{folder} holds a {manifest['format']}, not a {kind}.")
            if (version := manifest["version"]) > VERSION:
                raise CheckpointError(
                    f"{folder} has format version {version}, and this release reads up to "
                    f"version {VERSION}. Upgrade scale_bema."
                )
            self._index = _INDEXES[version](folder, manifest)
            self.meta = manifest["meta"]
        self.tensors = self._index.tensors
        self._files = weakref.ref(OpenFiles())

    def pieces(self, group: str, shard: Shard) -> list[LazyShard]:
        """The stored elements of `shard`, after checking their checksums."""
        spec = self.tensors[group].get(shard.key)
        if spec is None:
            raise CheckpointError(f"{self.folder} is from another model: it has no {shard.key}.")
        first_dim = 1 if shard.padded else 0  # the number of padding rows depends on the layout
        if spec.shape[first_dim:] != shard.shape[first_dim:] or len(spec.shape) < first_dim:
            raise CheckpointError(
                f"{self.folder} is from another model: {shard.key} has shape {spec.shape} there "
                f"and {shard.shape} here."
            )
        whole = Shard.whole(shard.key, spec.shape)
        common = whole.overlap(shard)
        return [self._lazy(group, whole.part(common[0]), verify=True)] if common else []

    def whole(self, group: str, key: str, *, verify_now: bool = True) -> LazyShard:
        """A whole tensor, of which only the parts asked for are ever in memory.

        Without `verify_now`, only its files' sizes are checked now, and each part's values when
        they are read. That saves a pass over the disk.
        """
        return self._lazy(group, Shard.whole(key, self.tensors[group][key].shape), verify_now)

    def _lazy(self, group: str, box: Shard, verify: bool) -> LazyShard:
        files = self._files() or OpenFiles()
        self._files = weakref.ref(files)
        dtype, locate = self.tensors[group][box.key].dtype, partial(self._index.locate, group)
        stored = StoredBox(self.folder, box, dtype, locate, files, self._alone)
        stored.check(values=verify)
        return LazyShard(box, dtype, stored)
