// The root, the run, the two indexes and the way to a base (section 3).

import { realpath } from "node:fs/promises";
import { join } from "node:path";
import { requireKnownFeatures, requireKnownVersion } from "./compatibility.js";
import { checkBasePath } from "./delta.js";
import { openEntry } from "./entry.js";
import { check, InvalidError } from "./errors.js";
import { Folder } from "./folder.js";
import { checkSiblingFolders } from "./names.js";
import { readNode, readRoot } from "./nodes.js";
import { checkSchema } from "./schemas.js";
import { checkTaggedMapping, checkTaggedMembers } from "./tagged.js";

/**
 * Read a checkpoint's top manifests. `run` is the run's manifest, `tables` and `dense` are the items of the
 * indexes, and `open(key)` gives the entry with that key or alias. Nothing else is read until it is needed.
 */
export async function openCheckpoint(path) {
  const folder = new Folder(path);
  const { rootFile, digest } = await readRoot(folder);
  check(!(await realpath(path)).endsWith(".embzarr-draft"), "root-committed", path, "it is a draft");
  requireKnownVersion(rootFile, "zarr.json");
  requireKnownFeatures(rootFile?.attributes?.embzarr, [], "zarr.json");
  const root = checkSchema(rootFile, "root", "zarr.json");
  const version = ["1.0", "1.1"].includes(root.version) ? root.version : "1.2";
  const readChild = async (node, schema) =>
    checkSchema(await readNode(folder, node, root.children[node]), schema, node, version);

  const run = await readChild("run", "run");
  const agrees = run.version === root.version && run.save_id === root.save_id;
  check(agrees, "run-agrees", "run", "its version or save_id is not the root's");
  checkTaggedMapping(run.metadata, "run");
  checkTaggedMembers(run.extra_state, "run");
  const named = version === "1.0" ? undefined : run.base;
  if (named) checkBasePath(named.path, "run");

  const tables = (await readChild("tables", "tables-index")).entries;
  const dense = (await readChild("dense", "dense-index")).entries;
  const byKey = indexByKey({ tables, dense });
  let base;
  const context = { folder, version, base: () => (base ??= openBase(path, named)) };
  return {
    run,
    tables,
    dense,
    digest,
    isDelta: Boolean(named),
    async open(key) {
      if (!byKey.has(key)) throw new RangeError(`${path} has no entry "${key}"`);
      return openEntry(context, ...byKey.get(key));
    },
  };
}

async function openBase(deltaPath, named) {
  check(named, "base-present", "run", "an entry needs a base, but the run names none");
  const path = join(await realpath(deltaPath), named.path);
  const base = await openCheckpoint(path).catch((error) => {
    throw error.rule === "root-committed" ? new InvalidError("base-present", path, "it is missing") : error;
  });
  const same = base.digest === named.sha256 && base.run.save_id === named.save_id;
  check(same, "base-same", path, "it is not the checkpoint that the delta was saved against");
  check(!base.isDelta, "base-full", path, "it is itself a delta");
  return base;
}

function indexByKey(indexes) {
  const byKey = new Map();
  for (const [index, items] of Object.entries(indexes)) {
    const folders = items.map((item) => item.folder);
    checkSiblingFolders(folders, index);
    for (const item of items) {
      for (const key of [item.key, ...(item.aliases ?? [])]) {
        check(!byKey.has(key), "key-unique", index, `"${key}" appears twice`);
        byKey.set(key, [index, item]);
      }
    }
  }
  return byKey;
}
