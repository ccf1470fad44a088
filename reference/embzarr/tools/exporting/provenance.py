"""Where exported values came from, for the formats that can say so."""

from embzarr.tools.selection.rows import Selection


def provenance(selection: Selection) -> dict[str, str]:
    return {
        "embzarr.save_id": selection.table._tree.root.save_id,
        "embzarr.table": selection.table.key,
        "embzarr.dtype": selection.dtype,
    }


def values_name(selection: Selection) -> str:
    """A slot may have any name, even one that the file needs for something else."""
    taken = selection.name in (selection.id_name, "__metadata__")
    return f"optimizer/{selection.name}" if taken else selection.name
