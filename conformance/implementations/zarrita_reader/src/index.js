// An embzarr 1.2 reader on zarrita, written from the specification alone.

export { openCheckpoint } from "./checkpoint.js";
export { toFloat32 } from "./dtypes.js";
export { InvalidError, UnsupportedError } from "./errors.js";
export { checkFollows } from "./ids.js";
