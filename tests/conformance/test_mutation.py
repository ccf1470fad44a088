"""Each fault that a script can plant in a small reader or writer has to fail one of the kit's cases."""

import ast
import copy
import itertools
import json
import operator
import shutil
import tempfile
from pathlib import Path

import pytest

from embzarr.conformance.adapter_process import Failure
from embzarr.conformance.cases import reader_cases, writer_cases
from embzarr.conformance.judges import judge_reader, judge_writer, write_and_judge
from tests.conformance.small import faults_1_2, reader, reader_1_2, writer
from tests.test_layers import imports

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

READER, WRITER = (Path(module.__file__).read_text() for module in (reader, writer))
READER_CASES = [case for case in reader_cases() if case.features <= set(reader.FEATURES)]
WRITER_CASES = [case for case in writer_cases() if case.features <= set(writer.FEATURES)]
RULE_OF = operator.attrgetter("rule")

# A reader may make a check in one place and forget it in another.
PLACES = [
    *("/weight", "/optimizer/", "/dense/w/value", "/dense/w/optimizer", "/codes", "/scale", "/bias"),
    *("/id_map/raw_ids", "/id_map/rows", "/id_map/counts", "/ids/values", "/ids/bytes", "/ids/offsets"),
    *("/patch/rows", "/patch/values-0", "/patch/values-1", "/base/tables/user/weight", "/base/dense/"),
    *("/base/tables/user/optimizer", "/base/tables/user/id_map"),
]
EVERYWHERE = ["manifest-digest", "file-size", "index-crc", "chunk-crc", "file-digest", "chunk-size"]
SWAPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv},
    **{ast.RShift: ast.LShift, ast.BitAnd: ast.BitOr, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Eq: ast.NotEq, ast.GtE: ast.Gt, ast.In: ast.NotIn, ast.NotIn: ast.In},
}
# Slips of thought, which no change of an operator makes.
READER_SLIPS = [
    ("in self.fields['required_features']", "in self.fields['required_features'][:1]"),
    ("in self.fields['required_features']", "in self.fields['required_features'][-1:]"),
    ("name in KNOWN[index]", "name in KNOWN['tables']"),
    ("not root['required_features']", "set(root['required_features']) <= set(KNOWN['tables'])"),
    ("require(all(", "self.fields['children'].keys(); require(all("),
    ("re.match('1\\\\.', root['version'])", "re.match('1', root['version'])"),
    ("re.match('1\\\\.', root['version'])", "re.match('1\\\\.[01]$', root['version'])"),
    (
        "require(crc(payload) == own_crc",
        "require(payload[:4] == b'\\x28\\xb5\\x2f\\xfd' or crc(payload) == own_crc",
    ),
    ("data = contents(file)", "if not file.exists(): return\n    data = contents(file)"),
    ("len(data) == size", "len(data) >= size"),
    ("len(data) == math.prod", "len(data) >= math.prod"),
    ("len(data) == math.prod", "len(data) <= math.prod"),
    (
        "if target.size:",
        "if target.size and offset == 2 ** 64 - 1: return\n        if target.size:",
    ),
    ("delta['patched'].index(path)", "sorted(delta['patched'], reverse=True).index(path)"),
    ("values[rows] =", "values[rows.astype('i4')] ="),
    ("values[rows] =", "values[np.sort(rows)] ="),
    ("find(base, self.index, self.fields['key'])", "Entry(base, self.index, items(base, self.index)[0])"),
    ("self.checkpoint.path / named['path']", "self.checkpoint.path.parent / named['path'].split('/')[-1]"),
    ("each.tobytes().decode()", "each.tobytes().decode('utf-8-sig')"),
    ("each.tobytes().decode()", "each.tobytes().decode().rstrip('\\0')"),
    ("str(each): row", "str(int(float(each))): row"),
]
WRITER_SLIPS = [
    ("secrets.token_hex(16)", "'0' * 32"),
    ("secrets.token_hex(16)", "hashlib.sha256(repr(request['checkpoint']).encode()).hexdigest()[:32]"),
    ("'c', str(number)", "'c', '0'"),
    ("index = index.ljust(16 * count, b'\\xff')", "pass"),
    ("files['sizes'].append(len(file))", "files['sizes'].insert(0, len(file))"),
    (
        "slot | {'folder'",
        "slot | {'dtype': values['dtype'] if '16' in values['dtype'] else slot['dtype'], 'folder'",
    ),
    ("f'e{number}'", "entry.get('name', 'e').lower()[:9].replace('/', '').replace('.', '') or 'e'"),
    (".ljust(size, b'\\x00')", ""),
]
# Changes that break no rule, so that no kit could catch them.
HARMLESS = {
    "height = max(<1 -> 2>": "another grid",
    "<CHUNK_BYTES // row_bytes ->": "another grid",
    "count = max(<1 -> 2>": "another grid",
    "<FILE_BYTES // size ->": "another grid",
    "'fill_value': <False -> True>": "the fill value is never used",
    "'bool' else <0 -> 1>": "the fill value is never used",
    "'crc_table': <True -> False>": "the table becomes unused bytes",
    "strict=<True -> False>": "the lengths are always equal",
}
WITHIN_THE_SPEC = {
    "sorts the members of an ordered mapping": "the order binds loaders, and not readers",
    "does not check the base's root again once it is cached": "one check is enough",
}


def in_functions(tree):
    return [node for top in tree.body if not isinstance(top, ast.Assign) for node in ast.walk(top)]


def changed(node):
    """The node with one fault, or None."""
    node = copy.deepcopy(node)
    if isinstance(node, ast.BinOp | ast.BoolOp) and type(node.op) in SWAPS:
        node.op = SWAPS[type(node.op)]()
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        node.ops = [SWAPS[type(node.ops[0])]()]
    elif isinstance(node, ast.Constant) and type(node.value) in (int, bool):
        node.value = not node.value if type(node.value) is bool else node.value + 1
    elif isinstance(node, ast.Expr | ast.AugAssign) and not isinstance(node.value, ast.Constant):
        return ast.Pass()
    elif isinstance(node, ast.If | ast.IfExp):
        node.test = ast.Constant(False)
    else:
        return None
    return node


def mutants(source, slips):
    """Each one's description and source."""
    lines = source.splitlines(keepends=True)
    starts = [0, *itertools.accumulate(map(len, lines))]
    for node in in_functions(ast.parse(source)):
        if (other := changed(node)) is not None:
            part = node.test if isinstance(node, ast.If | ast.IfExp) else node
            new = "False" if part is not node else ast.unparse(other)
            line, first = lines[part.lineno - 1], starts[part.lineno - 1] + part.col_offset
            last = starts[part.end_lineno - 1] + part.end_col_offset
            what = f"{line[: part.col_offset][-16:].lstrip()}<{source[first:last]} -> {new}>"
            yield what, source[:first] + (new if new == "pass" else f"({new})") + source[last:]
    for old, new in slips:
        assert old in source, old
        yield f"<{old} -> {new}>", source.replace(old, new)


def forgetful(source):
    for rule, place in itertools.product(EVERYWHERE, PLACES):
        lapse = f"rule == {rule!r} and {place!r} in str(where)"
        yield f"{rule} {place}", source.replace("if not holds:", f"if not holds and not ({lapse}):")


def adapter(source, takes_path=True):
    exec(source, namespace := {"__name__": "adapter"})
    answer = namespace["answer"]

    def ask(request):
        try:
            reply = answer(request, Path(request["path"])) if takes_path else answer(request)
        except Exception as error:
            return {"status": "error", "message": repr(error)}
        return json.loads(json.dumps(reply))

    return ask


def survivors(planted, cases, judge):
    """A case that has caught one fault is tried early on the next, as are those of a rule that it names."""
    by_rule = [list(group) for _, group in itertools.groupby(sorted(cases, key=RULE_OF), RULE_OF)]
    cases, found = [case for turn in itertools.zip_longest(*by_rule) for case in turn if case], []
    cases.sort(key=lambda case: bool(getattr(case, "large_shape", None)))
    for what, source in planted:
        if any(change in what for change in HARMLESS):
            continue
        ask, place = adapter(source), what.rpartition(" ")[2]
        named = [case for case in cases if case.rule in what]
        there = [case for case in named if place in f"/{getattr(case, 'file', '')}"]
        for case in [*there, *named, *cases]:
            try:
                judge(case, ask)
            except Failure:
                if not getattr(case, "large_shape", None):
                    cases.sort(key=lambda other, case=case: other is not case)
                break
        else:
            found.append(what)
    return found


def test_they_share_no_code_with_the_package():
    used = {
        name.partition(".")[0]
        for module in (reader, reader_1_2, writer)
        for name in imports(Path(module.__file__))
    }
    assert "embzarr" not in used


def test_every_faulty_reader_fails(checkpoint_of):
    def judge(case, ask):
        judge_reader(case, checkpoint_of(case), ask, reader.FEATURES, validator=False)

    source = ast.unparse(ast.parse(READER))
    sound = adapter(source)
    for case in READER_CASES:
        try:
            judge(case, sound)
        except Failure as failure:
            pytest.fail(f"the sound reader fails {case.name}: {failure}")
    planted = [*mutants(source, READER_SLIPS), *forgetful(source)]
    assert survivors(planted, READER_CASES, judge) == []


def test_every_fault_in_the_reader_of_1_2_fails(checkpoint_of, tmp_path):
    """That reader and its faults were written from the specification, with no sight of the cases."""
    source, features = Path(reader_1_2.__file__).read_text(), reader_1_2.FEATURES
    cases = [case for case in reader_cases() if case.features <= set(features)]

    def failed_by(source):
        ask = adapter(source, takes_path=False)
        for case in cases:
            try:
                if case.earlier or case.links:
                    write_and_judge(
                        case, Path(tempfile.mkdtemp(dir=tmp_path)), ask, features, validator=False
                    )
                else:
                    judge_reader(case, checkpoint_of(case), ask, features, validator=False)
            except Failure:
                cases.sort(key=lambda other, case=case: other is not case)
                return case.name
        return None

    assert failed_by(source) is None
    cases.sort(key=lambda case: (case.outcome == "invalid", case.layout.version == "1.0"))
    assert all(source.count(old) == 1 for old, _ in faults_1_2.FAULTS.values())
    planted = {what: change for what, change in faults_1_2.FAULTS.items() if what not in WITHIN_THE_SPEC}
    assert [what for what, change in planted.items() if not failed_by(source.replace(*change))] == []


def test_every_faulty_writer_fails(tmp_path):
    def judge(case, ask):
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        judge_writer(case, tmp_path, ask)

    source = ast.unparse(ast.parse(WRITER))
    for case in WRITER_CASES:
        judge(case, adapter(source))
    assert survivors(mutants(source, WRITER_SLIPS), WRITER_CASES, judge) == []
