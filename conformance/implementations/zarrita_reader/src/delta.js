// Arrays that a delta takes from its base (section 3, "Deltas").

import { check } from "./errors.js";
import { product } from "./grid.js";

export const PATCH_ROWS = "patch/rows";

export function checkBasePath(path, where) {
  const parts = path.split("/");
  const up = parts.findIndex((part) => part !== "..");
  const names = parts.slice(up);
  const isName = (name) => !["", ".", ".."].includes(name) && !/[\\\0-\x1f]/.test(name);
  const valid = up >= 1 && up <= 4 && names.length <= 8 && names.every(isName);
  check(valid, "base-path", where, "it is not a path that a base may have");
}

/** Given the arrays that a full checkpoint would have, those that lie in the entry's own folder. */
export function storedArrays(whole, { delta, shape, encoding }, where) {
  if (!delta) return whole;
  const { inherited, patched, rows } = delta;
  const stored = new Map(whole);
  for (const path of [...inherited, ...patched]) {
    check(stored.delete(path), "delta-arrays", where, `${path} is unknown, or named twice`);
  }
  const counted = patched.length > 0 ? rows >= 1 && rows <= shape[0] : rows === 0;
  check(counted, "delta-arrays", where, `a patch cannot have ${rows} rows`);
  for (const [i, path] of patched.entries()) {
    const array = whole.get(path);
    const allowed = encoding?.type !== "rowwise_quantized" && !/^(ids|id_map)\//.test(path);
    check(allowed && array.shape[0] === shape[0], "delta-arrays", where, `${path} cannot be patched`);
    stored.set(`patch/values-${i}`, { shape: [rows, ...array.shape.slice(1)], dtype: array.dtype });
    stored.set(PATCH_ROWS, { shape: [rows], dtype: "int64" });
  }
  return stored;
}

/** A Map from each patched row to its place in the patch. */
export function placesOf({ data }, height, where) {
  const ascends = data.every((row, i) => row > (i > 0 ? data[i - 1] : -1n) && row < height);
  check(ascends, "patch-rows", where, "the patch's rows do not ascend within the entry");
  return new Map(Array.from(data, (row, place) => [Number(row), place]));
}

export function patchedArray(base, places, patch) {
  return {
    async read(rows) {
      const result = await base.read(rows);
      const width = product(result.shape.slice(1));
      const targets = rows ? rows.flatMap((row, i) => (places.has(row) ? [i] : [])) : [...places.keys()];
      const { data } = await patch.read(rows && targets.map((i) => places.get(rows[i])));
      for (const [i, target] of targets.entries()) {
        result.data.set(data.subarray(i * width, (i + 1) * width), target * width);
      }
      return result;
    },
    checkWholeFiles: () => base.checkWholeFiles(),
  };
}
