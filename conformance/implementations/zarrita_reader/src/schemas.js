// The format's published JSON Schemas, which cover the fields of single manifests.

import { readdirSync, readFileSync } from "node:fs";
import Ajv from "ajv/dist/2020.js";
import { InvalidError } from "./errors.js";

function schemasOf(version) {
  const folder = new URL(`../../../../schema/${version}/`, import.meta.url);
  return readdirSync(folder).map((name) => JSON.parse(readFileSync(new URL(name, folder), "utf8")));
}

const ajv = new Ajv({
  strict: false, // Ajv's strict mode asks more of a schema than JSON Schema does
  schemas: ["1.0", "1.1", "1.2"].flatMap(schemasOf),
});

/** Check a zarr.json against the schema of that name, and return its manifest. */
export function checkSchema(document, name, where, version = "1.2") {
  const validate = ajv.getSchema(`urn:embzarr:schema:${version}:${name}`);
  if (validate(document)) return document.attributes?.embzarr;
  const [fault] = validate.errors;
  throw new InvalidError(ruleOf(fault, name), where, `${fault.instancePath || "it"} ${fault.message}`);
}

function ruleOf({ schemaPath, instancePath }, name) {
  if (schemaPath.includes("/limited_")) return "limit-count";
  if (schemaPath.includes("/$defs/folder/pattern")) return "name-safe";
  return name === "array" && !instancePath.startsWith("/attributes") ? "zarr-profile" : "manifest-schema";
}
