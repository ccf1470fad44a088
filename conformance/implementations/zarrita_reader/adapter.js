// Serves the conformance kit's protocol: `node adapter.js`.

import { createInterface } from "node:readline";
import { checkFollows, InvalidError, openCheckpoint, UnsupportedError } from "./src/index.js";

const FEATURES = [
  ...["dense", "float16", "bfloat16", "zstd", "blosc", "rowwise_quantized", "slot_rows"],
  ...["index_features", "ids", "from_base", "spare_rows", "follows", "extended_state", "hardened"],
];

function describeArray({ dtype, shape, data }) {
  return { dtype, shape, hex: Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("hex") };
}

async function describeOptimizer(entry) {
  const { optimizer } = entry.manifest;
  if (!optimizer) return null;
  const slots = [];
  for (const [name, { column_bounds }] of Object.entries(optimizer.slots)) {
    slots.push([name, { ...describeArray(await entry.readSlot(name)), column_bounds }]);
  }
  return { ...optimizer, slots: Object.fromEntries(slots) };
}

function describeRecord(record, arrays) {
  if (!arrays) return null;
  const described = Object.entries(arrays).map(([name, array]) => [name, describeArray(array)]);
  return { ...record, arrays: Object.fromEntries(described) };
}

async function describeTableFields(table) {
  const { name, sharding, features, pooling, row_space } = table.manifest;
  const id_map = describeRecord(row_space, await table.readIdMap());
  const ids = describeRecord(table.manifest.ids, await table.readIds());
  return { name, sharding, features, pooling, id_map, ids };
}

async function describeEntries(checkpoint, index) {
  const described = [];
  for (const { key, aliases } of checkpoint[index]) {
    try {
      const entry = await checkpoint.open(key);
      described.push({
        key,
        aliases,
        follows: entry.manifest.follows,
        values: describeArray(await entry.read()),
        optimizer: await describeOptimizer(entry),
        ...(index === "tables" && (await describeTableFields(entry))),
      });
      await entry.checkRemainder();
      await checkFollows(entry, checkpoint);
    } catch (error) {
      if (!(error instanceof UnsupportedError)) throw error;
      described.push({ key, status: "unsupported" });
    }
  }
  return described;
}

const OPERATIONS = {
  hello: () => ({ features: FEATURES }),

  async read({ path }) {
    const checkpoint = await openCheckpoint(path);
    const { step, metadata, extra_state } = checkpoint.run;
    const tables = await describeEntries(checkpoint, "tables");
    const dense = await describeEntries(checkpoint, "dense");
    return { checkpoint: { step, metadata, extra_state, tables, dense } };
  },

  async rows({ path, key, rows }) {
    const table = await (await openCheckpoint(path)).open(key);
    return { values: describeArray(await table.read(rows)) };
  },

  async find({ path, key, ids }) {
    const table = await (await openCheckpoint(path)).open(key);
    const rows = [];
    for (const id of ids) rows.push(await table.find(id));
    return { rows };
  },
};

async function answer(request) {
  try {
    return { status: "ok", ...(await OPERATIONS[request.op](request)) };
  } catch (error) {
    if (error instanceof InvalidError) return { status: "invalid", message: error.message };
    if (error instanceof UnsupportedError) return { status: "unsupported", message: error.message };
    return { status: "error", message: error.stack };
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await answer(JSON.parse(line))));
}
