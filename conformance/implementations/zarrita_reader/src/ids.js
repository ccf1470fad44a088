// A table's ids, and their index (section 3, "Ids").

import { isUtf8 } from "node:buffer";
import { sha256 } from "./bytes.js";
import { check } from "./errors.js";
import { sameList } from "./grid.js";

/** The arrays of the group `ids`, as pairs for the Map of `expectedArrays`. */
export function idArrays({ type, bytes, stride }, rows) {
  const array = (name, length, axis, dtype = "int64") => [
    `ids/${name}`,
    { shape: [length], dtype, axes: [axis] },
  ];
  const own =
    type === "int64"
      ? [array("values", rows, "row")]
      : [array("offsets", rows + 1, "id_offset"), array("bytes", bytes, "id_byte", "uint8")];
  const fences = array("fences", Math.ceil(rows / stride), "fence");
  return [...own, array("keys", rows, "entry"), array("rows", rows, "entry"), fences];
}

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
export async function findId(given, { type, stride }, height, read) {
  const id = type === "int64" ? BigInt(given) : Buffer.from(given);
  const [key, fences] = [keyOf(id), await read("fences")];
  const below = fences.filter((fence) => fence < key).length;
  const notAbove = fences.filter((fence) => fence <= key).length;
  const places = range(Math.max(below - 1, 0) * stride, Math.min(notAbove * stride, height));
  const keys = await read("keys", places);
  const matching = places.filter((_, i) => keys[i] === key);
  for (const row of Array.from(await read("rows", matching), Number)) {
    if (type === "int64") {
      if ((await read("values", [row]))[0] === id) return row;
    } else {
      const [start, stop] = Array.from(await read("offsets", [row, row + 1]), Number);
      if (id.equals(await read("bytes", range(start, stop)))) return row;
    }
  }
  return -1;
}

/** `arrays` holds the elements of every array of `ids`, by name. */
export function checkIds(record, { values, offsets, bytes, keys, rows, fences }, where) {
  const ids = values ? [...values] : splitStrings(offsets, bytes, where);
  const distinct = new Set(ids.map((id) => (values ? id : id.toString("hex"))));
  check(distinct.size === ids.length, "ids-unique", where, "two rows have the same id");

  // The sort is stable, so equal keys stay in the order of their rows.
  const pairs = ids.map((id, row) => [keyOf(id), BigInt(row)]).sort(([a], [b]) => Number(a - b));
  const fenced = keys.filter((_, i) => i % record.stride === 0);
  const indexed = pairs.every(([key, row], i) => keys[i] === key && rows[i] === row);
  check(indexed && sameList(fences, fenced), "ids-index", where, "the index is not that of the ids");

  const parts = (values ? [values] : [offsets, bytes]).map(asBuffer);
  check(sha256(Buffer.concat(parts)) === record.sha256, "ids-digest", where, "the ids have another digest");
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
