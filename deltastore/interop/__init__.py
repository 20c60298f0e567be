"""Between a store and other tools: exports, imports, and a store for TorchRec's own trackers.

Each format is a module `<name>_format` with `export` and `read`, imported only when it is used.
"""

from deltastore.interop.formats import FORMATS, export_version, format_by_name, import_checkpoint

__all__ = ["FORMATS", "export_version", "format_by_name", "import_checkpoint"]
