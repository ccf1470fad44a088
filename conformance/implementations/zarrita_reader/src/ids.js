// A table's ids, their index, and the entries that follow them (section 3).

import { isUtf8 } from "node:buffer";
import { sha256 } from "./bytes.js";
import { check, UnsupportedError } from "./errors.js";
import { sameList } from "./grid.js";

/** How many of a table's rows there are up to the last that has an id, and how many have one. */
export function extentOf(record, rows) {
  const { length = rows, count = rows } = record;
  return { length, count, hasGaps: count < length };
}

/** The arrays of the group `ids`, as pairs for the Map of `expectedArrays`. */
export function idArrays(record, rows) {
  const [{ type, bytes, stride }, { length, count, hasGaps }] = [record, extentOf(record, rows)];
  const array = (name, size, axis, dtype = "int64") => [
    `ids/${name}`,
    { shape: [size], dtype, axes: [axis] },
  ];
  const prefix = hasGaps ? "masked_" : "";
  const own =
    type === "int64"
      ? [array(`${prefix}values`, length, "row")]
      : [array(`${prefix}offsets`, length + 1, "id_offset"), array("bytes", bytes, "id_byte", "uint8")];
  if (hasGaps) own.push(array("present", length, "row", "bool"));
  const fences = array("fences", Math.ceil(count / stride), "fence");
  return [...own, array("keys", count, "entry"), array("rows", count, "entry"), fences];
}

/** The name that an array of `ids` has where there are no gaps. */
export const plainName = (path) => path.replace(/^ids\/(masked_)?/, "");

/** An id is a BigInt or a Buffer. The key of the latter is its CRC-64/XZ. */
function keyOf(id) {
  if (typeof id === "bigint") return id;
  let crc = BigInt.asUintN(64, -1n);
  for (const byte of id) {
    crc ^= BigInt(byte);
    for (let bit = 0; bit < 8; bit++) crc = (crc >> 1n) ^ (crc & 1n ? 0xc96c5795d7870f42n : 0n);
  }
  return BigInt.asIntN(64, ~crc);
}

const range = (start, stop) => Array.from({ length: Math.max(0, stop - start) }, (_, i) => start + i);

/** The row of an id, which is a BigInt or a string, or -1. `read(name, places)` reads an array of `ids`. */
export async function findId(given, record, height, read) {
  const [{ type, stride }, { count, hasGaps }] = [record, extentOf(record, height)];
  const id = type === "int64" ? BigInt(given) : Buffer.from(given);
  const [key, fences] = [keyOf(id), await read("fences")];
  const below = fences.filter((fence) => fence < key).length;
  const notAbove = fences.filter((fence) => fence <= key).length;
  const places = range(Math.max(below - 1, 0) * stride, Math.min(notAbove * stride, count));
  const keys = await read("keys", places);
  const matching = places.filter((_, i) => keys[i] === key);
  for (const row of Array.from(await read("rows", matching), Number)) {
    if (hasGaps && !(await read("present", [row]))[0]) continue;
    if (type === "int64") {
      if ((await read("values", [row]))[0] === id) return row;
    } else {
      const [start, stop] = Array.from(await read("offsets", [row, row + 1]), Number);
      if (id.equals(await read("bytes", range(start, stop)))) return row;
    }
  }
  return -1;
}

/** `arrays` holds the elements of every array of `ids`, by its `plainName`. */
export function checkIds(record, { values, offsets, bytes, present, keys, rows, fences }, where) {
  const held = values ? [...values] : splitStrings(offsets, bytes, where);
  const used = range(0, held.length).filter((row) => !present || present[row]);
  if (present) {
    const filled = held.every((id, row) => present[row] || (values ? id === 0n : id.length === 0));
    const counted = used.length === record.count && present.at(-1);
    check(counted && filled, "ids-spare", where, "the spare rows are miscounted, or hold more than a filler");
  }
  const distinct = new Set(used.map((row) => (values ? held[row] : held[row].toString("hex"))));
  check(distinct.size === used.length, "ids-unique", where, "two rows have the same id");

  // The sort is stable, so equal keys stay in the order of their rows.
  const pairs = used.map((row) => [keyOf(held[row]), BigInt(row)]).sort(([a], [b]) => Number(a - b));
  const fenced = keys.filter((_, i) => i % record.stride === 0);
  const indexed = pairs.every(([key, row], i) => keys[i] === key && rows[i] === row);
  check(indexed && sameList(fences, fenced), "ids-index", where, "the index is not that of the ids");

  const parts = [values, offsets, bytes, present].filter(Boolean).map(asBuffer);
  check(sha256(Buffer.concat(parts)) === record.sha256, "ids-digest", where, "the ids have another digest");
}

/** Check an open entry against the table that it follows, if any. No read depends on this. */
export async function checkFollows({ manifest, node }, checkpoint) {
  const { follows, shape, ids } = manifest;
  if (follows === undefined) return;
  check(manifest.required_features.includes("follows"), "feature-declared", node, "it uses follows");
  const isTable = (key) => checkpoint.tables.some((item) => item.key === key);
  check(isTable(follows), "ids-follows", node, "what it follows is not the key of a table");
  let leader;
  try {
    leader = (await checkpoint.open(follows)).manifest;
  } catch (error) {
    if (error instanceof UnsupportedError) return; // that blocks the leader alone
    throw error;
  }
  const leads = leader.ids && leader.follows === undefined && leader.shape[0] === shape[0];
  check(leads, "ids-follows", node, "its leader needs ids and as many rows, and may follow nothing");
  const agrees = !isTable(manifest.key) || ["type", "length", "sha256"].every((n) => ids?.[n] === leader.ids[n]);
  check(agrees, "ids-follows", node, "it does not have its leader's ids");
}

const asBuffer = (data) => Buffer.from(data.buffer, data.byteOffset, data.byteLength);

function splitStrings(offsets, bytes, where) {
  const ends = Array.from(offsets, Number);
  const rises = ends.every((end, i) =>
    i === 0 ? end === 0 : end >= ends[i - 1] && end - ends[i - 1] <= 65536,
  );
  check(rises && ends.at(-1) === bytes.length, "ids-offsets", where, "the offsets do not span the bytes");
  const strings = ends.slice(1).map((end, i) => asBuffer(bytes.subarray(ends[i], end)));
  check(strings.every(isUtf8), "ids-utf8", where, "an id is not UTF-8");
  return strings;
}
