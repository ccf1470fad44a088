// The rules for a table's own fields (section 3).

import { check } from "./errors.js";
import { risesTo } from "./grid.js";
import { extentOf } from "./ids.js";
import { checkSiblingFolders } from "./names.js";
import { checkTagged, checkTaggedMembers } from "./tagged.js";

export function checkTable(table, where) {
  const requireDeclared = (feature) =>
    check(table.required_features.includes(feature), "feature-declared", where, `it uses ${feature}`);

  checkSharding(table.sharding, table.shape, where);
  if (table.encoding.type === "rowwise_quantized") {
    requireDeclared("rowwise_quantized");
    const valid = table.dtype === "float32" && table.optimizer === null;
    check(valid, "quantized-table", where, "it must be float32 and have no optimizer");
  }
  if (table.row_space.type === "slot") {
    requireDeclared("slot_rows");
    check(!table.ids, "ids-table", where, "it has both ids and an id map");
    checkRowSpace(table.row_space, table.shape[0], where);
  }
  if (table.ids) {
    const { length, count } = extentOf(table.ids, table.shape[0]);
    if (count < table.shape[0]) requireDeclared("spare_rows");
    const fits = count <= length && length <= table.shape[0];
    check(fits, "ids-spare", where, "its count or length is too large");
  }
}

function checkSharding({ world_size, offsets, sizes, ranks }, [rows, dim], where) {
  const aligned = offsets.length === sizes.length && sizes.length === ranks.length;
  check(aligned, "sharding-bounds", where, "offsets, sizes and ranks differ in length");
  const boxes = new Map();
  for (const [i, [top, left]] of offsets.entries()) {
    const [bottom, right] = [top + sizes[i][0], left + sizes[i][1]];
    const inside = bottom <= rows && right <= dim && ranks[i] < world_size;
    check(inside, "sharding-bounds", where, `shard ${i} is out of range`);
    boxes.set(`${[top, left, bottom, right]}`, [top, left, bottom, right]);
  }

  // Signed corners cancel where boxes meet. Only an exact cover leaves just the table's own.
  const corners = new Map();
  const add = (corner, sign) => corners.set(corner, (corners.get(corner) ?? 0) + sign);
  const addBox = ([top, left, bottom, right], sign) => {
    add(`${top},${left}`, sign);
    add(`${top},${right}`, -sign);
    add(`${bottom},${left}`, -sign);
    add(`${bottom},${right}`, sign);
  };
  for (const box of boxes.values()) addBox(box, 1);
  addBox([0, 0, rows, dim], -1);
  const exact = [...corners.values()].every((sum) => sum === 0);
  check(exact, "sharding-cover", where, "the shards overlap or leave a gap");
}

const freeIdOf = ({ free_id }) => BigInt(free_id.$int ?? free_id);

function checkRowSpace({ arrays, shard_bounds, free_id, parameters }, rows, where) {
  checkTagged(free_id, where);
  checkTaggedMembers(parameters, where);
  checkSiblingFolders(Object.keys(arrays), where);
  const typed = arrays.raw_ids === "int64" && (arrays.rows ?? "int64") === "int64";
  check(typed, "id-map-shape", where, "it needs raw_ids, and that and rows must be int64");
  const free = freeIdOf({ free_id });
  check(BigInt.asIntN(64, free) === free, "id-map-shape", where, "free_id is not an int64");
  check(risesTo(shard_bounds, rows), "id-map-shape", where, "shard_bounds do not rise from 0 to the rows");
}

/** `rows` holds the values of the id map's array of that name. */
export function checkIdMapRows(rows, bounds, where) {
  for (let shard = 1; shard < bounds.length; shard++) {
    const start = bounds[shard - 1];
    const sorted = rows.slice(start, bounds[shard]).sort();
    const complete = sorted.every((row, i) => row === BigInt(start + i));
    check(complete, "id-map-rows", where, `the shard at ${start} does not name each of its rows once`);
  }
}

/** `ids` holds the `raw_ids` of a sorted map. */
export function checkIdMapOrder(ids, rowSpace, where) {
  const [free, starts] = [freeIdOf(rowSpace), new Set(rowSpace.shard_bounds)];
  const follows = (id, previous) => id > previous || (id === free && previous === free);
  const ascends = ids.every((id, i) => starts.has(i) || follows(id, ids[i - 1]));
  check(ascends, "id-map-order", where, "an id is repeated or out of order in its shard");
}
