"""Faults to plant in reader_1_2.py, each of which breaks the specification.

A fault is a text that occurs once in the reader's source, and the text to put in its place.
"""

BASE_FOLDER = 'os.path.normpath(os.path.join(self.folder, link["path"]))'
BASE_ROOT_CHECK = (
    'require(sha256(read_file(f"{folder}/zarr.json", "base-present")) == link["sha256"], "base-same")'
)
BASE_ENTRY = "base = self.checkpoint.base.entry(self.index, self.key)"
CACHE_KEY = 'cache_key = (folder, link["sha256"])'
ID_BYTES = 'data = text.encode("utf-8", "surrogatepass")'
ID_RANGE = "if not lowest <= value < lowest + 2**64:"
FENCES = 'table.array("ids/fences").whole().view("<i8")'
INDEX_ROWS = 'table.array("ids/rows").take(places).view("<i8")'
SAME_ID = "if has_id and own == data:"
PATCH_ROWS = 'patch_rows = self.patch_rows.whole().view("<i8")'
PATCH_PLACE = 'self.delta["patched"].index(path)'
ADD = "return result + self.addends[run].astype(self.bits)"
RUN_OFFSET = "source, k = self.sources[run], rows - self.starts[run]"
FILE_NAME = 'name = self.separator.join(["c", *map(str, position)])'
STATE_FIELDS = 'pick(checkpoint.manifest("state"), "world_size", "values", "rank_values")'
SCALE_AND_BIAS = 'elements(path).view("<f2").astype("<f4")[:, None] for path in ("scale", "bias")'

FAULTS = {
    # Ids: strings
    "normalizes a sought string": (
        ID_BYTES,
        'data = __import__("unicodedata").normalize("NFC", text).encode()',
    ),
    "trims spaces from a sought string": (ID_BYTES, 'data = text.strip(" ").encode()'),
    "ends a sought string at its first NUL": (ID_BYTES, 'data = text.partition("\\0")[0].encode()'),
    "drops a byte order mark from a sought string": (
        ID_BYTES,
        'data = text.removeprefix("\\ufeff").encode()',
    ),
    "takes a string of digits for a number": (
        ID_BYTES,
        'data = (str(int(text)) if re.fullmatch("[0-9]{1,18}", text) else text).encode()',
    ),
    "encodes each half of a surrogate pair on its own": (
        ID_BYTES,
        'units = np.frombuffer(text.encode("utf-16-le"), "<u2").tolist()\n'
        '        data = "".join(map(chr, units)).encode("utf-8", "surrogatepass")',
    ),
    "hashes only the first 4,096 bytes of a string": ("crc64.xz(data)", "crc64.xz(data[:4096])"),
    "keeps the length of a string in 16 bits": (
        "lengths = stops - starts",
        "lengths = (stops - starts) % 2**16",
    ),
    "keeps offsets in 16 bits": (
        'offsets.take(rows).view("<i8"), offsets.take(rows + 1).view("<i8")',
        '(offsets.take(at).view("<i8") % 2**16 for at in (rows, rows + 1))',
    ),
    "never finds the empty string": (SAME_ID, "if has_id and own and own == data:"),
    "trusts a key without comparing the id": (SAME_ID, "if has_id:"),
    "compares only the lengths of strings that share a key": (
        SAME_ID,
        "if has_id and len(own) == len(data):",
    ),
    "takes a prefix of the row's string for a match": (SAME_ID, "if has_id and own.startswith(data):"),
    "compares strings only up to a NUL": (
        SAME_ID,
        'if has_id and own.partition(b"\\0")[0] == data.partition(b"\\0")[0]:',
    ),
    # Ids: integers
    "parses a sought integer as a double": ("value = int(text)", "value = int(float(text))"),
    "takes -1 for 2^64 - 1 in a table of uint64": (ID_RANGE, "if not -(2**63) <= value < lowest + 2**64:"),
    "takes 2^64 - 1 for -1 in a table of int64": (ID_RANGE, "if not lowest <= value < 2**64:"),
    "wraps an integer of more than 64 bits": (
        ID_RANGE,
        "if abs(value) < 2**64 and not lowest <= value < lowest + 2**64:",
    ),
    "never finds the least int64": (
        ID_RANGE,
        "if value == -(2**63) or not lowest <= value < lowest + 2**64:",
    ),
    "never finds the greatest integer of the type": (
        ID_RANGE,
        "if not lowest <= value < lowest + 2**64 - 1:",
    ),
    "clamps an integer that the type cannot hold": (
        "value = int(text)",
        'least = 0 if id_type == "uint64" else -(2**63)\n'
        "    value = min(max(int(text), least), least + 2**64 - 1)",
    ),
    "takes a uint64 for its own key": (
        'return data, int.from_bytes(data, "little", signed=True)',
        "return data, value",
    ),
    "reports uint64 ids as int64": (
        '{"type": table.ids["type"],',
        '{"type": table.ids["type"].removeprefix("u") if table.ids["type"] != "utf8" else "utf8",',
    ),
    # Ids: the index
    "tries only the first row with a key": ("== key).tolist():", "== key).tolist()[:1]:"),
    "tries only two rows with a key": ("== key).tolist():", "== key).tolist()[:2]:"),
    "searches only from the last fence that is not above the key": (
        "max(below - 1, 0) * table.stride",
        "max(not_above - 1, 0) * table.stride",
    ),
    "searches at most two strides of keys": (
        "min(not_above * table.stride, keys.shape[0])",
        "min(min(not_above, below + 1) * table.stride, keys.shape[0])",
    ),
    "reads only the first 256 fences": (FENCES, FENCES + "[:256]"),
    "keeps the stride in 32 bits": (
        'self.stride = integer(self.ids["stride"])',
        'self.stride = integer(self.ids["stride"]) % 2**32',
    ),
    "counts one fence even where there is no id": (
        "(grid([count], [self.stride]),",
        "(grid([max(count, 1)], [self.stride]),",
    ),
    "keeps the rows of the index in 16 bits": (INDEX_ROWS, INDEX_ROWS + " % 2**16"),
    "keeps places in the index in 15 bits": (
        "places.append(start + place)",
        "places.append((start + place) % 2**15)",
    ),
    "answers only the first request for a repeated id": (
        'if (parsed := parse_id(text, table.ids["type"])) is None:',
        'if (parsed := parse_id(text, table.ids["type"])) is None or texts.index(text) < asker:',
    ),
    "shares cached fences between tables with equal ids": (
        'keys, fences = table.array("ids/keys"), ' + FENCES,
        "keys, fences = BASES.setdefault(\n"
        '        (table.checkpoint.folder, table.ids["sha256"]), (table.array("ids/keys"), ' + FENCES + ")\n"
        "    )",
    ),
    # Ids: spare rows and gaps
    "takes a count of 0 for no count": (
        'if self.since(2, self.ids, "count") is not None:',
        'if self.since(2, self.ids, "count"):',
    ),
    "expects gaps wherever a row is spare": (
        "self.has_gaps = count < length",
        "self.has_gaps = count < rows",
    ),
    "sees gaps only if the last row has an id": (
        "self.has_gaps = count < length",
        "self.has_gaps = count < length == rows",
    ),
    "counts fences by the length and not the count": (
        "grid([count], [self.stride])",
        "grid([length], [self.stride])",
    ),
    "takes a real id for a filler": (
        SAME_ID,
        'if own == data and not (table.has_gaps and own in (b"", bytes(8))):',
    ),
    "returns a spare row that the index proposes": (SAME_ID, "if own == data:"),
    "takes only 1 for true in present": (".take(rows) != 0 if", ".take(rows) == 1 if"),
    "leaves out ids that have no elements": (
        "    if table.ids is not None:\n        arrays",
        '    if table.ids is not None and table.id_arrays["keys"][0] != [0]:\n        arrays',
    ),
    # Columns
    "reads only the columns whose names are lower case": (
        "for name in table.columns}",
        "for name in table.columns if name == name.lower()}",
    ),
    "cuts a column's name at a dot": (
        '{name: table.dump(f"columns/{name}")',
        '{name.partition(".")[0]: table.dump(f"columns/{name}")',
    ),
    "leaves out a column named as an array of the index": (
        "for name in table.columns}",
        "for name in table.columns if name not in ID_INDEX}",
    ),
    "leaves out the columns of a quantized table": (
        "if table.columns:",
        "if table.columns and table.code_bits is None:",
    ),
    "leaves out the columns of a table whose rows are slots": (
        "if table.columns:",
        'if table.columns and "id_map" not in result:',
    ),
    "leaves out the columns of a table with no rows": (
        "if table.columns:",
        "if table.columns and table.shape[0]:",
    ),
    "leaves out the ids of a quantized table": (
        "if self.ids is not None:",
        "self.ids = None if self.code_bits else self.ids\n        if self.ids is not None:",
    ),
    # Entries that follow a table
    "drops follows from an entry of the state": (
        '"follows")) is not None:',
        '"follows")) is not None and index != "state":',
    ),
    "needs a leader to come before the table that follows it": (
        'result["follows"] = leader',
        'keys = [other["key"] for other in checkpoint.manifest("tables")["entries"]]\n'
        '            require(index != "tables" or leader in keys[: keys.index(entry.key)], "ids-follows")\n'
        '            result["follows"] = leader',
    ),
    # State
    "leaves out a state that has no entries": (
        "if checkpoint.has_state():",
        'if checkpoint.has_state() and checkpoint.manifest("state")["entries"]:',
    ),
    "drops shared values of the state that are null, zero or empty": (
        STATE_FIELDS,
        STATE_FIELDS + "\n"
        '        result["state"]["values"] = {k: v for k, v in result["state"]["values"].items() if v}',
    ),
    "keeps only the format's names of 1.1 in the state": (
        STATE_FIELDS,
        STATE_FIELDS + "\n"
        '        known = (":model", ":rng", ":schedulers")\n'
        '        shared = result["state"]["values"].items()\n'
        '        result["state"]["values"] = {k: v for k, v in shared if k[:1] != ":" or k in known}',
    ),
    "drops a shared value whose name the ranks have too": (
        STATE_FIELDS,
        STATE_FIELDS + "\n"
        '        for name in result["state"]["rank_values"]:\n'
        '            result["state"]["values"].pop(name, None)',
    ),
    "sorts the members of an ordered mapping": (
        'return json.loads(data.decode("utf-8"))',
        "def sort(fields):\n"
        '        inner = fields.get("$ordered")\n'
        '        return {"$ordered": dict(sorted(inner.items()))} if isinstance(inner, dict) else fields\n\n'
        '    return json.loads(data.decode("utf-8"), object_hook=sort)',
    ),
    "reads only the state's entries whose keys start with state:": (
        'dump_index(checkpoint, "state")}',
        '[e for e in dump_index(checkpoint, "state") if e["key"].startswith("state:")]}',
    ),
    "reads a state folder that the root does not name": (
        'self.minor >= 1 and "state" in self.children',
        'self.minor >= 1 and ("state" in self.children or os.path.isdir(f"{self.folder}/state"))',
    ),
    "drops the aliases of the state's entries": (
        'item.get("aliases", [])',
        'item.get("aliases", []) if index != "state" else []',
    ),
    # Deltas: finding the base
    "does not follow links to the delta's real folder": (
        "os.path.realpath(folder)",
        "os.path.abspath(folder)",
    ),
    "follows only a link that is the last part of the path": (
        "os.path.realpath(folder)",
        "os.path.realpath(folder) if os.path.islink(folder) else folder",
    ),
    "follows only one link of a chain": (
        "os.path.realpath(folder)",
        "os.path.realpath(os.path.dirname(folder)) + os.sep + os.path.basename(folder)\n"
        "        if os.path.islink(self.folder):\n"
        "            target = os.path.join(os.path.dirname(self.folder), os.readlink(self.folder))\n"
        "            self.folder = os.path.normpath(target)",
    ),
    "refuses a base that is a link": (
        CACHE_KEY,
        'require(os.path.realpath(folder) == folder, "base-path")\n        ' + CACHE_KEY,
    ),
    "looks for the base only beside the delta": (
        BASE_FOLDER,
        'os.path.join(os.path.dirname(self.folder), link["path"].rpartition("/")[2])',
    ),
    "percent-decodes the base's path": (
        BASE_FOLDER,
        're.sub("%([0-9A-Fa-f]{2})", lambda match: chr(int(match[1], 16)), ' + BASE_FOLDER + ")",
    ),
    "ends the base's path at # or ?": (
        BASE_FOLDER,
        'os.path.normpath(os.path.join(self.folder, re.split("[#?]", link["path"])[0]))',
    ),
    "strips the dot that starts the name of a base": (
        BASE_FOLDER,
        'os.path.normpath(os.path.join(self.folder, re.sub(r"/\\.+(?=[^./])", "/", link["path"])))',
    ),
    "trims spaces from the base's path": (
        BASE_FOLDER,
        'os.path.normpath(os.path.join(self.folder, link["path"].strip()))',
    ),
    "normalizes the Unicode of the base's path": (
        BASE_FOLDER,
        '__import__("unicodedata").normalize("NFC", ' + BASE_FOLDER + ")",
    ),
    "does not check the digest of the base's root": (
        BASE_ROOT_CHECK,
        'read_file(f"{folder}/zarr.json", "base-present")',
    ),
    "does not check the base's save_id": ('require(base.save_id == link["save_id"], "base-same")', "pass"),
    "does not check the base's root again once it is cached": (
        BASE_ROOT_CHECK,
        'if (folder, link["sha256"]) not in BASES:\n            ' + BASE_ROOT_CHECK,
    ),
    "caches bases by their relative path": (CACHE_KEY, 'cache_key = link["path"]'),
    "caches bases by their folder alone": (CACHE_KEY, "cache_key = folder"),
    "caches bases by their digest alone": (CACHE_KEY, 'cache_key = link["sha256"]'),
    "does not check the features of the base's root": (
        "BASES[cache_key] = Checkpoint(folder)",
        "BASES[cache_key] = base = Checkpoint.__new__(Checkpoint)\n"
        "            with contextlib.suppress(UnsupportedError):\n"
        "                base.__init__(folder)\n"
        '            root = read_manifest(folder, link["sha256"])\n'
        '            base.save_id, base.children, base.manifests = root["save_id"], root["children"], {}',
    ),
    "reads the base as if it had the delta's version": (
        "base = BASES[cache_key]",
        "base = Checkpoint(folder)\n        base.minor = self.minor",
    ),
    "refuses a base of a later version than the delta": (
        "base = BASES[cache_key]",
        'base = BASES[cache_key]\n        require(base.minor <= self.minor, "base-same")',
    ),
    # Deltas: the base's arrays
    "finds the base's entry by its folder": (
        BASE_ENTRY,
        'items = self.checkpoint.base.manifest(self.index)["entries"]\n'
        '        keys = {other["folder"]: other["key"] for other in items}\n'
        "        key = keys.get(os.path.basename(self.folder), self.key)\n"
        "        base = self.checkpoint.base.entry(self.index, key)",
    ),
    "finds the base's table by its short name": (
        BASE_ENTRY,
        'items = self.checkpoint.base.manifest(self.index)["entries"]\n'
        '        keys = {other["name"]: other["key"] for other in items if self.index == "tables"}\n'
        '        key = keys.get(self.manifest.get("name"), self.key)\n'
        "        base = self.checkpoint.base.entry(self.index, key)",
    ),
    "looks in the base's dense index for an entry of the state": (
        BASE_ENTRY,
        'base = self.checkpoint.base.entry(self.index.replace("state", "dense"), self.key)',
    ),
    "opens every entry of the base's index": (
        BASE_ENTRY,
        'for other in self.checkpoint.base.manifest(self.index)["entries"]:\n'
        "            Entry(self.checkpoint.base, self.index, other)\n        " + BASE_ENTRY,
    ),
    "finds the base's slot by its name": (
        'require(path in base.arrays, "base-arrays")',
        'own, theirs = ((e.manifest["optimizer"] or {"slots": {}})["slots"] for e in (self, base))\n'
        '        moved = {own[name]["folder"]: theirs[name]["folder"] for name in own if name in theirs}\n'
        '        if path.startswith("optimizer/") and path[10:] in moved:\n'
        '            path = f"optimizer/{moved[path[10:]]}"\n'
        '        require(path in base.arrays, "base-arrays")',
    ),
    "needs the base's entry to have the delta's type": (
        'require(base.delta is None, "base-full")',
        'require(base.delta is None and base.dtype == self.dtype, "base-full")',
    ),
    "needs the base's entry to have the delta's width": (
        'require(base.delta is None, "base-full")',
        'require(base.delta is None and base.shape[1:] == self.shape[1:], "base-full")',
    ),
    "checks only the width of the base's type": (
        "require(base_dtype == dtype and",
        "require(WIDTHS[base_dtype] == WIDTHS[dtype] and",
    ),
    "takes the base's optimizer step": (
        '"values", "fused") | {"slots": slots}',
        '"values", "fused") | {"slots": slots} | (\n'
        "        pick(entry.checkpoint.base.entry(entry.index, entry.key)"
        '.manifest["optimizer"] or {}, "step")\n'
        '        if entry.delta and record["step"] is None else {}\n'
        "    )",
    ),
    "takes the base's columns where the delta has none": (
        "    if table.columns:\n",
        "    if table.delta and not table.columns:\n"
        '        table = table.checkpoint.base.entry("tables", table.key)\n'
        "    if table.columns:\n",
    ),
    "takes the base's ids where the delta has none": (
        "    if table.ids is not None:\n        arrays",
        "    if table.delta and table.ids is None:\n"
        '        result |= pick(dump_table(table.checkpoint.base.entry("tables", table.key)), "ids")\n'
        "    if table.ids is not None:\n        arrays",
    ),
    "takes the base's state where the delta has none": (
        "    if checkpoint.has_state():\n",
        '    if checkpoint.minor >= 1 and run.get("base") and not checkpoint.has_state():\n'
        "        with contextlib.suppress(InvalidError), parsing():\n"
        "            checkpoint = checkpoint.base\n"
        "    if checkpoint.has_state():\n",
    ),
    "takes the base's extra_state where the delta has none": (
        '| pick(run, "extra_state")',
        '| pick(run, "extra_state")\n'
        '    if checkpoint.minor >= 1 and run.get("base") and "extra_state" not in run:\n'
        "        with contextlib.suppress(InvalidError), parsing():\n"
        '            result |= pick(checkpoint.base.manifest("run"), "extra_state")',
    ),
    "prefers a leftover digest in children to the lists": (
        "if self.delta is None:",
        'if self.delta is None or path in self.manifest["children"]:',
    ),
    "matches an inherited path by its start": (
        'if path in self.delta["inherited"]:',
        'if path.startswith(tuple(self.delta["inherited"])):',
    ),
    # Deltas: patches
    "numbers patches in the order of their paths": (PATCH_PLACE, 'sorted(self.delta["patched"]).index(path)'),
    "numbers patches in the order of the manifest": (
        PATCH_PLACE,
        '[other for other in self.arrays if other in self.delta["patched"]].index(path)',
    ),
    "puts values-10 before values-2": (
        PATCH_PLACE,
        'sorted(range(len(self.delta["patched"])), key=str)[' + PATCH_PLACE + "]",
    ),
    "keeps the numbers of patched rows in 16 bits": (
        "in_patch = patch_rows[places] == rows",
        "in_patch = patch_rows[places] % 2**16 == rows",
    ),
    "keeps places in a patch in 8 bits": ("places[in_patch])", "places[in_patch] % 2**8)"),
    "keeps places in a patch in 16 bits": ("places[in_patch])", "places[in_patch] % 2**16)"),
    "searches only the first chunk of patch/rows": (
        PATCH_ROWS,
        PATCH_ROWS + "[: self.patch_rows.chunk_shape[0]]",
    ),
    "searches only the first file of patch/rows": (
        PATCH_ROWS,
        PATCH_ROWS + "[: self.patch_rows.chunk_shape[0] * self.patch_rows.per_file[0]]",
    ),
    "patches only the first request for a repeated row": (
        "in_patch = patch_rows[places] == rows",
        "first = np.isin(np.arange(len(rows)), np.unique(rows, return_index=True)[1])\n"
        "        in_patch = (patch_rows[places] == rows) & first",
    ),
    "expects the rows of a patch to be asked for in order": (
        "places[in_patch])",
        "np.sort(places[in_patch]))",
    ),
    "takes a patched row of zeros for no change": (
        "result[in_patch] = self.patch.take(places[in_patch])",
        "result[in_patch] = self.patch.take(places[in_patch])\n"
        "        zero = ~result.any(axis=tuple(range(1, result.ndim))) & (rows < self.base.shape[0])\n"
        "        result[zero] = self.base.take(rows[zero])",
    ),
    "patches only arrays of one or two axes": (
        "[count, *shape[1:]], dtype)",
        "[count, *shape[1:2]], dtype)",
    ),
    "takes a base_rows of 0 for none": ("shape if base_rows is None else", "shape if not base_rows else"),
    "applies base_rows to inherited arrays too": (
        "return self.base_array(path, shape, dtype)",
        'grown = self.since(2, self.delta, "base_rows")\n'
        "            return self.base_array(path, shape if grown is None else [grown, *shape[1:]], dtype)",
    ),
    "skips the base's check if the patch has every row": (
        "base = self.base_array(path, base_shape, dtype)",
        "base = Array(shape, dtype) if count == shape[0] else self.base_array(path, base_shape, dtype)",
    ),
    "patches scale and bias only along with codes": (
        'if path in self.delta["patched"]:',
        'if path in ("scale", "bias") and path in self.delta["patched"]:\n'
        '            if "codes" not in self.delta["patched"]:\n'
        "                return self.base_array(path, shape, dtype)\n"
        '        if path in self.delta["patched"]:',
    ),
    "decodes a delta's codes with the base's bits": (
        'self.code_bits = integer(encoding["bits"])',
        'self.code_bits = integer(encoding["bits"])\n'
        '            if self.delta and "codes" in self.delta["inherited"] + self.delta["patched"]:\n'
        '                self.code_bits = self.checkpoint.base.entry("tables", self.key).code_bits',
    ),
    # Deltas: splices
    "splices from the array of the same path": (
        'self.base_array(splice["of"],',
        'self.base_array(splice["array"],',
    ),
    "takes a null of for the array of the same path": (
        'of = None if splice["of"] is None else self.base_array(splice["of"], None, dtype)',
        'of = self.base_array(splice["of"] or splice["array"], None, dtype)',
    ),
    "skips the base's check if a splice has only literals": (
        'of = None if splice["of"] is None else',
        'of = None if splice["of"] is None or [splice["literals"]] == shape else',
    ),
    "adds no addend to literals": (
        ADD,
        "return result + (self.addends[run] * ~is_literal).astype(self.bits)",
    ),
    "adds no addend to endless zeros": (
        ADD,
        "return result + (self.addends[run] * (is_literal | (self.of is not None))).astype(self.bits)",
    ),
    "keeps an addend in 32 bits": (ADD, 'return result + self.addends[run].astype("i4").astype(self.bits)'),
    "passes an addend through a double": (
        ADD,
        'return result + self.addends[run].astype("f8").astype("i8").astype(self.bits)',
    ),
    "saturates a narrow sum and does not wrap it": (
        ADD,
        "if self.bits.itemsize < 8:\n"
        "            return (result + self.addends[run]).clip(0, np.iinfo(self.bits).max).astype(self.bits)\n"
        "        " + ADD,
    ),
    "adds to a float's value and not to its bits": (
        ADD,
        'if self.dtype.startswith("float"):\n'
        "            sums = (result.view(self.dtype) + self.addends[run]).astype(self.dtype)\n"
        "            return np.where(self.addends[run] == 0, result, sums.view(self.bits))\n        " + ADD,
    ),
    "takes literals in turn, whatever a run's source": (
        "(-1 - source + k)[is_literal]",
        "(np.cumsum((self.ends - self.starts) * (self.sources < 0))[run]"
        " - self.ends[run] + rows)[is_literal]",
    ),
    "expects the sources of runs to ascend": (
        RUN_OFFSET,
        'require((np.diff(self.sources[self.sources >= 0]) >= 0).all(), "splice-runs")\n        '
        + RUN_OFFSET,
    ),
    "keeps the source of a run in 16 bits": (
        RUN_OFFSET,
        'source, k = self.sources[run].astype("i2").astype("i8"), rows - self.starts[run]',
    ),
    "keeps the place within a run in 16 bits": (
        RUN_OFFSET,
        "source, k = self.sources[run], (rows - self.starts[run]) % 2**16",
    ),
    "keeps the number of a run in 8 bits": ('side="right")', 'side="right") % 2**8'),
    "reads only the first chunk of a splice's runs": (
        'runs.whole().view("<i8").T',
        'runs.whole()[: runs.chunk_shape[0]].view("<i8").T',
    ),
    "numbers literals among the splices that have some": (
        'f"patch/literals-{n}"',
        "f\"patch/literals-{sum(other['literals'] > 0 for other in self.delta['spliced'][:n])}\"",
    ),
    "numbers splices in the order of their paths": (
        "enumerate(splices)",
        'enumerate(sorted(splices, key=lambda splice: splice["array"]))',
    ),
    "puts runs-10 before runs-2": (
        "enumerate(splices)",
        "zip(sorted(range(len(splices)), key=str), splices)",
    ),
    # Features and versions
    "compares minor versions as text": ("self.minor = int(version[2])", "self.minor = int(version[2][0])"),
    "reads only the first digit of the major version": ('if version[1] != "1":', 'if version[1][0] != "1":'),
    "keeps the minor version in 8 bits": (
        "self.minor = int(version[2])",
        "self.minor = int(version[2]) % 2**8",
    ),
    "knows the features of 1.2 in an earlier version": ("if checkpoint.minor < 2:", "if False:"),
    "knows the features of 1.2 in version 1.0": ("if checkpoint.minor < 2:", "if checkpoint.minor == 1:"),
    "knows the features of 1.2 in no later version": (
        "if checkpoint.minor < 2:",
        "if checkpoint.minor != 2:",
    ),
    "knows a table's features on an entry of the state": (
        'TABLE_FEATURES if index == "tables" else',
        'TABLE_FEATURES if index != "dense" else',
    ),
    "knows an entry's features on the root": (
        'check_features(root["required_features"], set())',
        'check_features(root["required_features"], ENTRY_FEATURES)',
    ),
    "checks only the first feature": ("if not set(listed) <= known:", "if not set(listed[:1]) <= known:"),
    "compares features ignoring case": (
        "if not set(listed) <= known:",
        "if not {name.lower() for name in listed} <= known:",
    ),
    "takes the protocol's options for features": (
        "if not set(listed) <= known:",
        "if not set(listed) <= known | set(OPTIONS):",
    ),
    "trusts the index's features over the entry's": (
        'check_features(self.manifest["required_features"], known)',
        'listed = self.since(1, item, "required_features") or self.manifest["required_features"]\n'
        "        check_features(listed, known)",
    ),
    "heeds features in an index of version 1.0": ("if checkpoint.minor >= 1:", "if True:"),
    "lets an unsupported entry of the state block the checkpoint": (
        "    except UnsupportedError:\n",
        '    except UnsupportedError:\n        if index == "state":\n            raise\n',
    ),
    "expects a delta wherever from_base is listed": (
        'self.delta = self.since(1, self.manifest, "delta")',
        'self.delta = self.since(1, self.manifest, "delta")\n'
        '        if "from_base" in self.manifest["required_features"]:\n'
        '            require(self.delta, "delta-arrays")',
    ),
    "heeds delta in version 1.0": ('self.since(1, self.manifest, "delta")', 'self.manifest.get("delta")'),
    "heeds ids in version 1.0": ('self.since(1, self.manifest, "ids")', 'self.manifest.get("ids")'),
    "heeds state in version 1.0": ('self.minor >= 1 and "state" in', '"state" in'),
    "heeds columns in version 1.1": (
        'self.since(2, self.manifest, "columns")',
        'self.since(1, self.manifest, "columns")',
    ),
    "heeds follows in version 1.1": ("entry.since(2,", "entry.since(1,"),
    "heeds the count of ids in version 1.1": ('self.since(2, self.ids, "count")', 'self.ids.get("count")'),
    "heeds base_rows in version 1.1": (
        'self.since(2, self.delta, "base_rows")',
        'self.delta.get("base_rows")',
    ),
    "heeds splices in version 1.1": ('self.since(2, self.delta, "spliced")', 'self.delta.get("spliced")'),
    "refuses a stride written as 8.0": ('integer(self.ids["stride"])', 'int(str(self.ids["stride"]))'),
    "refuses a patch's rows written as 8.0": ('integer(self.delta["rows"])', 'int(str(self.delta["rows"]))'),
    "refuses a splice's runs written as 8.0": ('integer(splice["runs"])', 'int(str(splice["runs"]))'),
    # Arrays and their checks
    "puts file 10 before file 2 in the ids and patches": (
        "number = place_in(position, self.file_grid)",
        "number = place_in(position, self.file_grid)\n"
        '        if self.folder.split("/")[-2] in ("ids", "patch"):\n'
        "            number = sorted(range(len(self.sizes)), key=str).index(number)",
    ),
    "expects one separator in all the arrays of a folder": (
        FILE_NAME,
        "self.separator = BASES.setdefault(os.path.dirname(self.folder), self.separator)\n        "
        + FILE_NAME,
    ),
    "does not check the CRCs of a patch's chunks": (
        'require(ends_in_crc(chunk), "chunk-crc")',
        'require(ends_in_crc(chunk) or "/patch/values-" in self.folder, "chunk-crc")',
    ),
    "does not check the digests of the files of literals": (
        "require(sha256(crcs) == self.digests[number],",
        'require(sha256(crcs) == self.digests[number] or "/patch/literals-" in self.folder,',
    ),
    "does not check the digests of the files of present": (
        "require(sha256(crcs) == self.digests[number],",
        'require(sha256(crcs) == self.digests[number] or self.folder.endswith("/ids/present"),',
    ),
    "does not check the CRCs of the chunks of keys": (
        'require(ends_in_crc(chunk), "chunk-crc")',
        'require(ends_in_crc(chunk) or self.folder.endswith("/ids/keys"), "chunk-crc")',
    ),
    "does not check the digest of a column's manifest": (
        'require(sha256(data) == digest, "manifest-digest")',
        'require(sha256(data) == digest or folder.split("/")[-2] == "columns", "manifest-digest")',
    ),
    "does not check the digest of the state's manifest": (
        'require(sha256(data) == digest, "manifest-digest")',
        'require(sha256(data) == digest or folder.endswith("/state"), "manifest-digest")',
    ),
    "flushes subnormal scales and biases to zero": (
        SCALE_AND_BIAS,
        'np.where(e & 0x7C00, e, e & 0x8000).view("<f2").astype("<f4")[:, None]'
        ' for e in map(elements, ("scale", "bias"))',
    ),
}
