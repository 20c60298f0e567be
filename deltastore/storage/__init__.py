"""Bytes: filesystems and their quirks, Zarr arrays, codecs and thread pools. Never imports torch.

`Folder` is the only way to a filesystem, and `ZarrArray` the only way to an array's chunks.
Nothing here knows what a version or a table is.
"""

from deltastore.storage.arrays import (
    MAX_CHUNK_BYTES,
    MOST_CHUNKS_PER_OBJECT,
    ChunkError,
    Encoding,
    ZarrArray,
    decode_chunk,
    group_metadata,
    path_segment,
)
from deltastore.storage.backend import TEMPORARY, target_of, temporary_name
from deltastore.storage.codecs import Codec
from deltastore.storage.drivers import release_of
from deltastore.storage.dtypes import (
    DTYPE_NAMES,
    Array,
    Ids,
    as_bytes,
    ceil_div,
    in_native_order,
    is_float,
    numpy_dtype,
    rows_differ,
    stored_name,
)
from deltastore.storage.failures import BrokenUploadError, OutOfSpaceError
from deltastore.storage.folder import RETRY_DELAYS, Folder, Url, is_within
from deltastore.storage.parallel import (
    Spread,
    is_exiting,
    map_in_threads,
    on_executor,
    run_all,
    run_in_stages,
    thread_pool,
)
from deltastore.storage.places import Place, Stamp, check_object, stamp_of
from deltastore.storage.views import Overlay, ReadAhead
