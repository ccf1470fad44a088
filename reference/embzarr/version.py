"""The package's version, which is independent of the format's."""

__version__ = "0.3.0"
