"""Write a table, an optimizer slot or chosen rows to .npy, Parquet or safetensors."""

import argparse

from embzarr.cli.output import Exit, printable
from embzarr.cli.progress import progress_bar
from embzarr.cli.selecting import add_id_arguments, add_table_arguments, select
from embzarr.tools.exporting import WRITERS, export, writer_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] PATH TABLE OUT [ID ...]"
    add_table_arguments(parser)
    parser.add_argument(
        "out", metavar="OUT", help=f"a local file whose name ends in one of {', '.join(WRITERS)}"
    )
    add_id_arguments(parser, without_ids="the whole table is written")


def run(options: argparse.Namespace) -> int:
    writer_for(options.out)  # before ids are read, or an OUT that follows them would be taken for one
    selection = select(options, options.ids_file)
    with progress_bar("exporting") as progress:
        export(selection, options.out, progress)
    print(printable(f"{options.out}: {selection.count:,} x {selection.width} values of {selection.name}"))
    return Exit.FINE
