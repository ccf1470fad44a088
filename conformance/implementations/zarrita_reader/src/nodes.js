// Reading a node's zarr.json along the chain of digests (section 3).

import { sha256 } from "./bytes.js";
import { check } from "./errors.js";
import { parseJson } from "./json.js";

export async function readRoot(folder) {
  const bytes = await readLimited(folder, "zarr.json", "root-committed");
  const rootFile = parseJson(bytes, "zarr.json");
  check(rootFile?.attributes?.embzarr !== undefined, "root-committed", "zarr.json", "it has no manifest");
  return { rootFile, digest: sha256(bytes) };
}

export async function readNode(folder, node, digest) {
  const path = `${node}/zarr.json`;
  const bytes = await readLimited(folder, path, "manifest-present");
  check(sha256(bytes) === digest, "manifest-digest", path, "it is not the file that was saved");
  return parseJson(bytes, path);
}

async function readLimited(folder, path, ruleIfMissing) {
  const size = await folder.size(path);
  check(size !== undefined, ruleIfMissing, path, "it is missing");
  check(size <= 2 ** 26, "limit-size", path, "it is longer than 64 MiB");
  return folder.read(path, 0, size);
}
