"""A PyTorch Lightning strategy whose checkpoints are embzarr's, and resume on any number of processes."""

from embzarr.stack import StackError

try:
    import lightning.pytorch  # noqa: F401
except ImportError as error:
    message = f"embzarr.lightning needs Lightning: pip install 'embzarr[lightning]' ({error})"
    raise StackError(message) from error

from embzarr.lightning.strategy import EmbzarrStrategy

__all__ = ["EmbzarrStrategy"]
