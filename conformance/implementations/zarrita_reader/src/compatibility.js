// Versions and features (section 9). These come before the schema, which a later version need not match.

import { UnsupportedError } from "./errors.js";

export const FEATURES = { tables: ["rowwise_quantized", "slot_rows", "from_base"], dense: ["from_base"] };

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
