"""Stock Zarr readers must read what is written without them."""

import ml_dtypes
import numpy as np
import pytest
import tensorstore
import zarr

from deltastore import DeltaStore, InvalidInputError, Rows
from tests.support.layers import bundle_with, open_array


def with_tensorstore(layer, array):
    bundle, kvstore = bundle_with(layer, array), {"driver": "file", "path": f"{layer}/{array}"}
    if bundle:
        kvstore = {"driver": "zip", "base": f"file://{bundle}", "path": f"{array}/"}
    return tensorstore.open({"driver": "zarr3", "kvstore": kvstore}).result().read().result()


READERS = {"zarr-python": lambda *place: open_array(*place)[...], "tensorstore": with_tensorstore}


@pytest.mark.parametrize("codec", ["zstd", "lz4", "none"])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("chunk_bytes", [50, 2000], ids=["large arrays", "small arrays"])
def test_stock_readers_read_deltas_and_compacted_layers(
    url, reader, codec, chunk_bytes, each_format
):
    random = np.random.default_rng(0)
    kinds = ["float32", "float16", ml_dtypes.bfloat16, "int64", "uint8", "bool", "complex64"]
    columns = {np.dtype(k).name: (random.random((101, 3)) * 99).astype(k) for k in kinds}
    columns["flat"] = random.random(101)
    ids = np.arange(101) * 7
    store = DeltaStore(url, codec=codec, chunk_bytes=chunk_bytes)
    store.commit({"t": Rows(ids[:50], {k: v[:50] for k, v in columns.items()})}, step=0)
    store.commit({"t": Rows(ids[50:], {k: v[50:] for k, v in columns.items()})}, step=1)
    store.compact()
    full = next(url.glob("layers/2-full-*"))
    (delta,) = set(url.glob("layers/2-*")) - {full}
    for layer, start in ((delta, 50), (full, 0)):
        bundle = bundle_with(layer, "t/ids")
        assert bool(bundle) == (each_format > 1 and chunk_bytes == 2000)
        assert bool(open_array(layer, "t/ids").shards) == (each_format > 1 and not bundle)
        group = zarr.open_group(zarr.storage.ZipStore(bundle) if bundle else layer, mode="r")
        assert set(group["t"].array_keys()) == {"ids", *columns}
        for name, values in {"ids": ids, **columns}.items():
            found = READERS[reader](layer, f"t/{name}")
            assert (found.shape, found.tobytes()) == (
                values[start:].shape,
                values[start:].tobytes(),
            )
    array = open_array(full, "t/bfloat16")
    assert (array.dtype, dict(array.attrs)) == ("uint16", {"dtype": "bfloat16"})


@pytest.mark.parametrize("reader", READERS)
def test_the_default_codec_shrinks_floats_and_stock_readers_read_them(url, reader):
    values = np.random.default_rng(0).normal(size=(20_001, 63)).astype(np.float32)
    version = DeltaStore(url).commit({"t": Rows(np.arange(20_001), {"weight": values})}, step=0)
    assert values.nbytes / version.bytes > 1.19
    assert READERS[reader](next(url.glob("layers/*")), "t/weight").tobytes() == values.tobytes()


@pytest.mark.parametrize("options", [{"codec": "gzip"}, {"chunk_bytes": 0}, {"chunk_bytes": "4M"}])
def test_bad_encoding_options_are_refused(url, options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        DeltaStore(url, **options)
