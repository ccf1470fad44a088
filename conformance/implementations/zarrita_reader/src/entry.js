// A table or a dense value (section 3). Reads give `{dtype, shape, data}`, with `data` flat and in C order.

import { openArray } from "./array.js";
import { expectedArrays, plainGroups } from "./children.js";
import { dropLaterFields, knownFeatures, requireKnownFeatures } from "./compatibility.js";
import { PATCH_ROWS, patchedArray, placesOf, storedArrays } from "./delta.js";
import { check } from "./errors.js";
import { sameList } from "./grid.js";
import { checkIds, findId, idArrays, plainName } from "./ids.js";
import { readNode } from "./nodes.js";
import { checkOptimizer } from "./optimizer.js";
import { dequantize } from "./quantized.js";
import { checkSchema } from "./schemas.js";
import { checkIdMapOrder, checkIdMapRows, checkTable } from "./table.js";

/** `context` has the checkpoint's `folder`, the `version` of the schemas that apply, and its `base()`. */
export async function openEntry(context, index, item) {
  const { folder, version } = context;
  const node = `${index}/${item.folder}`;
  const isTable = index === "tables";
  const known = knownFeatures(index, version);
  if (version !== "1.0") requireKnownFeatures(item, known, index);
  const document = await readNode(folder, node, item.sha256);
  requireKnownFeatures(document?.attributes?.embzarr, known, node);
  const manifest = checkSchema(document, isTable ? "table" : "dense-entry", node, version);
  dropLaterFields(manifest, version);

  const fields = isTable ? ["key", "name", "dtype"] : ["key", "dtype"];
  const agrees =
    fields.every((name) => manifest[name] === item[name]) && sameList(manifest.shape, item.shape);
  check(agrees, "index-agrees", node, "the index describes another entry");
  if (isTable) checkTable(manifest, node);
  if (manifest.optimizer) checkOptimizer(manifest.optimizer, manifest.shape, node);

  const declared = !manifest.delta || manifest.required_features.includes("from_base");
  check(declared, "feature-declared", node, "it uses from_base");

  const whole = expectedArrays(manifest, isTable);
  const stored = storedArrays(whole, manifest, node);
  for (const child of [...stored.keys(), ...plainGroups(stored)]) {
    check(Object.hasOwn(manifest.children, child), "entry-children", node, `it has no digest for ${child}`);
  }
  const base = manifest.delta && (await entryInBase(await context.base(), index, manifest.key, node));
  return new (isTable ? Table : Entry)({ folder, node, manifest, whole, stored, base });
}

function entryInBase(base, index, key, where) {
  const found = base[index].some((item) => item.key === key);
  check(found, "base-arrays", where, "the base has no entry with this key");
  return base.open(key);
}

class Entry {
  #folder;
  #whole;
  #stored;
  #base;
  #opened = new Map();

  constructor({ folder, node, manifest, whole, stored, base }) {
    this.#folder = folder;
    this.#whole = whole;
    this.#stored = stored;
    this.#base = base;
    this.node = node;
    this.manifest = manifest;
  }

  /** The array at a path below the entry, such as "weight" or "optimizer/sum". */
  async array(child) {
    if (!this.#opened.has(child)) {
      this.#opened.set(child, await (this.#stored.has(child) ? this.#own(child) : this.#fromBase(child)));
    }
    return this.#opened.get(child);
  }

  async #own(child) {
    const document = await this.#readChild(child);
    return openArray(this.#folder, `${this.node}/${child}`, document, this.#stored.get(child));
  }

  async #fromBase(child) {
    if (!this.#whole.has(child)) throw new RangeError(`${this.node} has no array "${child}"`);
    const [ours, theirs] = [this.#whole.get(child), this.#base.#stored.get(child)];
    const same = theirs?.dtype === ours.dtype && sameList(theirs.shape, ours.shape);
    check(same, "base-arrays", this.node, `the base has no such ${child}`);
    const base = await this.#base.array(child);
    const number = this.manifest.delta.patched.indexOf(child);
    if (number < 0) return base;
    const places = placesOf(await (await this.array(PATCH_ROWS)).read(), ours.shape[0], this.node);
    return patchedArray(base, places, await this.array(`patch/values-${number}`));
  }

  async read() {
    return (await this.array("value")).read();
  }

  async readSlot(name) {
    const slots = this.manifest.optimizer?.slots ?? {};
    if (!Object.hasOwn(slots, name)) throw new RangeError(`${this.node} has no slot "${name}"`);
    return (await this.array(`optimizer/${slots[name].folder}`)).read();
  }

  /** Check what no read depends on: the plain groups, and the SHA-256 of whole files. */
  async checkRemainder() {
    for (const group of plainGroups(this.#stored)) {
      checkSchema(await this.#readChild(group), "group", `${this.node}/${group}`);
    }
    for (const child of new Set([...this.#whole.keys(), ...this.#stored.keys()])) {
      await (await this.array(child)).checkWholeFiles();
    }
  }

  #readChild(child) {
    return readNode(this.#folder, `${this.node}/${child}`, this.manifest.children[child]);
  }
}

class Table extends Entry {
  /** The given rows, in that order, or the whole table. */
  async read(rows) {
    const { encoding, shape } = this.manifest;
    const part = async (child) => (await this.array(child)).read(rows);
    if (encoding.type === "plain") return part("weight");
    const parts = { codes: await part("codes"), scale: await part("scale"), bias: await part("bias") };
    return dequantize(parts, encoding.bits, shape[1]);
  }

  /** The row that has this id, or -1. An int64 id is a BigInt or its decimal text. */
  async find(id) {
    const { ids, shape } = this.manifest;
    if (!ids) throw new RangeError(`${this.node} has no ids`);
    const paths = new Map(idArrays(ids, shape[0]).map(([path]) => [plainName(path), path]));
    const read = async (name, places) => (await (await this.array(paths.get(name))).read(places)).data;
    return findId(id, ids, shape[0], read);
  }

  /** The arrays of the ids by name, or null if the table has none. */
  async readIds() {
    const { ids, shape } = this.manifest;
    if (!ids) return null;
    const [arrays, elements] = [{}, {}];
    for (const [path] of idArrays(ids, shape[0])) {
      const array = await (await this.array(path)).read();
      arrays[path.slice("ids/".length)] = array;
      elements[plainName(path)] = array.data;
    }
    checkIds(ids, elements, this.node);
    return arrays;
  }

  /** The id map's arrays by name, or null if an id is its row number. */
  async readIdMap() {
    const { type, scheme, arrays, shard_bounds } = this.manifest.row_space;
    if (type !== "slot") return null;
    const found = new Map();
    for (const name of Object.keys(arrays))
      found.set(name, await (await this.array(`id_map/${name}`)).read());
    if (found.has("rows")) checkIdMapRows(found.get("rows").data, shard_bounds, this.node);
    if (scheme === "sorted") checkIdMapOrder(found.get("raw_ids").data, this.manifest.row_space, this.node);
    return Object.fromEntries(found);
  }
}
