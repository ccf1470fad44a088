"""What a version takes for itself stays free in the checkpoints of earlier ones."""

import json

import jsonschema
import pytest
import referencing

from embzarr import InvalidCheckpointError
from embzarr.conformance.cases import reader_cases
from embzarr.conformance.cases.encoder import encode
from embzarr.format.documents import VERSION, bundled, group_bytes
from embzarr.format.root import parse_index, parse_state

ITEM = {"key": "k", "name": "k", "folder": "k", "sha256": "0" * 64, "dtype": "a later type"}


def listings(section, version, feature):
    manifest = {"entries": [ITEM | {"required_features": [feature]}]}
    if section == "state":
        return parse_state(
            group_bytes(manifest | {"world_size": 1, "values": {}, "rank_values": {}}), version
        )[1]
    return parse_index(group_bytes(manifest), section, version)


@pytest.mark.parametrize(
    ("section", "feature"),
    [("tables", "spare_rows"), *((section, "extended_state") for section in ("tables", "dense", "state"))],
)
def test_an_index_item_with_a_feature_of_1_2_may_have_any_type_only_in_1_1(section, feature):
    assert [each.unknown_features for each in listings(section, "1.1", feature)] == [(feature,)]
    for version in ("1.2", "1.12"):
        with pytest.raises(InvalidCheckpointError, match="manifest-schema"):
            listings(section, version, feature)


def test_an_independent_validator_takes_the_current_schemas_and_the_valid_entries():
    schemas = {file.stem: json.loads(file.read_text()) for file in (bundled("schema") / VERSION).iterdir()}
    for name, schema in schemas.items():
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema["$id"] == f"urn:embzarr:schema:{VERSION}:{name}"
    registry = referencing.Registry().with_contents((schema["$id"], schema) for schema in schemas.values())
    of_entries = {"tables": "table", "dense": "dense-entry", "state": "dense-entry"}
    seen = set()
    for case in reader_cases():
        if (case.outcome, case.layout.version) != ("valid", VERSION):
            continue
        for file, data in encode(case.content, case.layout).items():
            section, *rest = file.split("/")
            if section in of_entries and len(rest) == 2:
                validator = jsonschema.Draft202012Validator(schemas[of_entries[section]], registry=registry)
                validator.validate(json.loads(data))
                seen.add(section)
    assert seen == set(of_entries)
