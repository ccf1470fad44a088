"""What the tests share that needs no torch."""

USER = "sparse.embedding_bags.user.weight"


def assert_refused(result, destination, status, *phrases):
    assert result.status == status, result
    for phrase in phrases:
        assert phrase in result.err
    assert not [left for left in destination.parent.iterdir() if destination.name in left.name]


def assert_other_lengths_refused(file, cli, path):
    data = file.read_bytes()
    for changed in [*(data[:length] for length in range(0, len(data), 7)), data[:-1], data + b"\0"]:
        file.write_bytes(changed)
        assert_refused(cli("import", file, path), path, 1, file.name)
