// The arrays that an entry's manifest calls for (sections 3 and 5).

import { sameList } from "./grid.js";
import { idArrays } from "./ids.js";

/** A Map from each array's path to its logical `shape` and `dtype`, and any fixed names of its `axes`. */
export function expectedArrays(manifest, isTable) {
  const { shape, dtype, encoding, row_space, ids, optimizer } = manifest;
  const [rows, dim] = shape;
  const arrays = new Map();

  if (!isTable) {
    arrays.set("value", { shape, dtype });
  } else if (encoding.type === "plain") {
    arrays.set("weight", { shape, dtype, axes: ["row", "col"] });
  } else {
    const width = Math.ceil((dim * encoding.bits) / 8);
    arrays.set("codes", { shape: [rows, width], dtype: "uint8", axes: ["row", "code_byte"] });
    arrays.set("scale", { shape: [rows], dtype: "float16", axes: ["row"] });
    arrays.set("bias", { shape: [rows], dtype: "float16", axes: ["row"] });
  }
  if (isTable && row_space.type === "slot") {
    for (const [name, type] of Object.entries(row_space.arrays)) {
      arrays.set(`id_map/${name}`, { shape: [rows], dtype: type, axes: ["entry"] });
    }
  }
  for (const [path, array] of isTable && ids ? idArrays(ids, rows) : []) arrays.set(path, array);
  for (const [name, slot] of Object.entries(optimizer?.slots ?? {})) {
    const axes = isTable ? slotAxes(name, slot, shape) : undefined;
    arrays.set(`optimizer/${slot.folder}`, { shape: slot.shape, dtype: slot.dtype, axes });
  }
  return arrays;
}

function slotAxes(name, slot, tableShape) {
  if (slot.column_bounds) return ["row", `${name}_block`];
  return sameList(slot.shape, tableShape) ? ["row", "col"] : undefined;
}

export function plainGroups(arrays) {
  const nested = [...arrays.keys()].filter((path) => path.includes("/"));
  return new Set(nested.map((path) => path.split("/")[0]));
}
