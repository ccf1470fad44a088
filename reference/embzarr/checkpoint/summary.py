"""A checkpoint at a glance, from its manifests alone."""

from embzarr.checkpoint.tree import Tree
from embzarr.errors import UnsupportedError
from embzarr.format import tagged
from embzarr.format.documents import Json
from embzarr.format.entries import DENSE, QUANTIZED, TABLES, TableEntry
from embzarr.format.root import Listing
from embzarr.parallel import map_in_order
from embzarr.storage import Location, open_store


def summarize(path: Location) -> Json:
    """Strict JSON, with the format's tags for values that JSON lacks."""
    tree = Tree(open_store(path))
    run = tree.run()
    threads = tree.store.threads_for_small_io
    tables, dense = (map_in_order(lambda x: _entry(tree, x), tree.index(s), threads) for s in (TABLES, DENSE))
    return {
        "path": tree.store.location,
        "version": tree.root.version,
        "save_id": tree.root.save_id,
        "step": run.step,
        "metadata": tagged.encode(run.metadata, "metadata"),
        "bytes": sum(entry.get("bytes", 0) for entry in tables + dense),
        "tables": tables,
        "dense": dense,
    }


def _entry(tree: Tree, listing: Listing) -> Json:
    summary: Json = {"key": listing.key, "name": listing.name, "path": listing.path}
    summary |= {"shape": list(listing.shape), "dtype": listing.dtype}
    try:
        stored = tree.entry(listing)
    except UnsupportedError as error:
        return summary | {"unsupported": error.message}
    entry = stored.entry
    summary["bytes"] = sum(file.size for reader in stored.arrays().values() for file in reader.manifest.files)
    summary["optimizer"] = entry.optimizer and entry.optimizer.to_json()
    if isinstance(entry, TableEntry):
        sharding = entry.sharding
        summary["features"] = list(entry.features)
        summary["encoding"] = {"type": QUANTIZED, "bits": entry.bits} if entry.bits else {"type": "plain"}
        summary["row_space"] = "slot" if entry.id_map else "index"
        summary["sharding"] = {
            "type": sharding.type,
            "world_size": sharding.world_size,
            "shards": len(sharding.table.ranks),
        }
    return summary
