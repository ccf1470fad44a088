"""Import DCP, torchsnapshot, `.npy` and safetensors sources, without torch."""

from embzarr.importers.importer import import_checkpoint
from embzarr.importers.options import ImportOptions
from embzarr.importers.report import ImportReport

__all__ = ["ImportOptions", "ImportReport", "import_checkpoint"]
