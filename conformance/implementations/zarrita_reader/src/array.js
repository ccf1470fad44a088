// One array, decoded by zarrita from a store that makes the checks (sections 5 and 7).

import * as zarr from "zarrita";
import { parseLayout } from "./array-layout.js";
import { sha256 } from "./bytes.js";
import { CheckedStore } from "./checked-store.js";
import { TYPED_ARRAYS } from "./dtypes.js";
import { check, InvalidError } from "./errors.js";
import { flatten, gridOrder, product } from "./grid.js";

/** `expected` holds the logical `shape` and `dtype` that the entry calls for, and any fixed `axes`. */
export function openArray(folder, node, document, expected) {
  const layout = parseLayout(document, expected, node);
  const { shape, dtype } = expected;
  // zarrita sees unsigned integers of the same width. That keeps every bit, and needs no Float16Array.
  const asBits = { ...document, data_type: `uint${8 * layout.itemBytes}`, fill_value: 0 };
  const array = new zarr.Array(new CheckedStore(folder, node, layout), "/", asBits);

  async function readRange(start, stop) {
    const selection = [zarr.slice(start, stop), ...layout.shape.slice(1).map(() => null)];
    try {
      const { data } = await zarr.get(array, selection, { createQueue: serialQueue });
      return new TYPED_ARRAYS[dtype](data.buffer, data.byteOffset, data.length);
    } catch (error) {
      if (!(error instanceof zarr.CodecPipelineError)) throw error;
      throw new InvalidError("chunk-size", node, `a chunk does not decode: ${error.cause?.message}`);
    }
  }

  async function readRows(rows) {
    const width = product(shape.slice(1));
    const data = new TYPED_ARRAYS[dtype](rows.length * width);
    const wrong = rows.findIndex((row) => !(Number.isInteger(row) && row >= 0 && row < shape[0]));
    if (wrong >= 0) throw new RangeError(`${node} has no row ${rows[wrong]}`);
    // Consecutive rows are read together.
    for (let first = 0, after = 1; width > 0 && first < rows.length; first = after++) {
      while (rows[after] === rows[after - 1] + 1) after++;
      data.set(await readRange(rows[first], rows[after - 1] + 1), first * width);
    }
    return { dtype, shape: [rows.length, ...shape.slice(1)], data };
  }

  return {
    /** The given rows, in that order, or the whole array. */
    async read(rows) {
      if (rows) return readRows(rows);
      const data = product(shape) > 0 ? await readRange(0, layout.shape[0]) : new TYPED_ARRAYS[dtype](0);
      return { dtype, shape, data };
    },

    async checkWholeFiles() {
      if (!layout.files.sha256) return;
      for (const position of gridOrder(layout.fileGrid)) {
        const path = `${node}/${["c", ...position].join(layout.separator)}`;
        const size = await folder.size(path);
        check(size !== undefined, "file-present", path, "it is missing");
        const saved = layout.files.sha256[flatten(position, layout.fileGrid)];
        check(sha256(await folder.read(path, 0, size)) === saved, "file-sha256", path, "it has changed");
      }
    },
  };
}

/** By default zarrita starts on every chunk at once, and a large array would run out of file handles. */
function serialQueue() {
  const tasks = [];
  return {
    add: (task) => tasks.push(task),
    async onIdle() {
      for (const task of tasks) await task();
    },
  };
}
