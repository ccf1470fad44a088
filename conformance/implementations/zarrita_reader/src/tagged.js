// Tagged values (section 2). They are checked, and handed on in their JSON form.

import { check } from "./errors.js";

const tagOf = (value) =>
  typeof value === "object" && value !== null
    ? Object.keys(value).find((key) => key.startsWith("$"))
    : undefined;

const FORMS = new Map([
  ["$float", (body) => ["inf", "-inf", "nan"].includes(body)],
  ["$int", (body) => typeof body === "string" && /^-?[0-9]{1,4000}$/.test(body)],
  ["$tuple", (body) => Array.isArray(body) && body.every(isTagged)],
  ["$map", isMapping],
  ["$counter", isMapping],
]);

function isMapping(body) {
  return Array.isArray(body) && body.every(isPair) && hasDistinctKeys(body);
}

function isTagged(value) {
  if (typeof value === "number") return Number.isFinite(value);
  if (typeof value !== "object" || value === null) return true;
  const tag = tagOf(value);
  if (tag === undefined) return Object.values(value).every(isTagged);
  return Object.keys(value).length === 1 && FORMS.has(tag) && FORMS.get(tag)(value[tag]);
}

const isPair = (pair) => Array.isArray(pair) && pair.length === 2 && pair.every(isTagged) && isKey(pair[0]);

function isKey(value) {
  if (typeof value !== "object" || value === null) return true;
  const tag = tagOf(value);
  if (tag === "$tuple") return value.$tuple.every(isKey);
  return tag === "$int" || (tag === "$float" && value.$float !== "nan");
}

const hasDistinctKeys = (pairs) => new Set(pairs.map(([key]) => identity(key))).size === pairs.length;

/** Equal for keys of equal value, such as 1, true and {"$int": "01"}. */
function identity(key) {
  if (key?.$tuple) return `(${key.$tuple.map(identity)})`;
  if (key?.$int || Number.isInteger(key) || typeof key === "boolean") return String(BigInt(key.$int ?? key));
  return JSON.stringify(key);
}

export function checkTagged(value, where) {
  check(isTagged(value), "json-tagged", where, "a number is out of range, or a $ object is malformed");
}

/** For objects such as `hyperparameters`, whose values are tagged but whose names are not. */
export function checkTaggedMembers(members, where) {
  for (const value of Object.values(members ?? {})) checkTagged(value, where);
}

export function checkTaggedMapping(value, where) {
  checkTagged(value, where);
  const standsForMapping = [undefined, "$map", "$counter"].includes(tagOf(value));
  check(standsForMapping, "json-tagged", where, "metadata is not a mapping");
}
