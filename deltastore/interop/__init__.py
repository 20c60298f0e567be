"""Between a store and other tools: exports, imports, and adapters for DCP and TorchRec.

Each format is a module `<name>_format` with `export` and, but for Parquet, `read`. It is imported
only when it is used.
"""

from deltastore.interop.formats import (
    EXPORT_FORMATS,
    IMPORT_FORMATS,
    export_changes,
    export_ids,
    export_version,
    format_by_name,
    import_checkpoint,
    read_state_dict,
)
from deltastore.interop.id_files import read_ids
