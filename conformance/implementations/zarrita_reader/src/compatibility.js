// Versions and features (section 9). These come before the schema, which a later version need not match.

import { UnsupportedError } from "./errors.js";

const BEFORE_1_2 = { tables: ["rowwise_quantized", "slot_rows", "from_base"], dense: ["from_base"] };
// This reader only returns values, so follows and extended_state ask nothing of it.
const FROM_1_2 = { tables: ["spare_rows", "follows", "extended_state"], dense: ["follows", "extended_state"] };

/** The features that an entry of this index may have. `version` is that of the schemas that apply. */
export const knownFeatures = (index, version) => [
  ...BEFORE_1_2[index],
  ...(version === "1.2" ? FROM_1_2[index] : []),
];

/** Remove the fields of an entry that only a later version gave a meaning. */
export function dropLaterFields(manifest, version) {
  if (version === "1.0") manifest.ids = manifest.delta = undefined;
  if (version === "1.2") return;
  manifest.follows = undefined;
  if (manifest.ids) manifest.ids = { ...manifest.ids, length: undefined, count: undefined };
}

// A malformed version or list passes both checks, so that the schema reports it as invalid.

export function requireKnownVersion(document, where) {
  const version = document?.attributes?.embzarr?.version;
  const major = typeof version === "string" && /^(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)$/.exec(version)?.[1];
  if (major && major !== "1") throw new UnsupportedError("version-major", where, `its version is ${version}`);
}

export function requireKnownFeatures(manifestOrItem, known, where) {
  const features = manifestOrItem?.required_features;
  for (const feature of Array.isArray(features) ? features : []) {
    if (typeof feature === "string" && !known.includes(feature)) {
      throw new UnsupportedError("feature-known", where, `it needs the feature "${feature}"`);
    }
  }
}
