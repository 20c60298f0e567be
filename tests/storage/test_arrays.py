"""Stock Zarr readers must read what is written without them."""

import json

import ml_dtypes
import numpy as np
import pytest
import tensorstore
import zarr

from deltastore import DeltaStore, InvalidInputError, Rows

READERS = {
    "zarr-python": lambda path: zarr.open_array(path, mode="r")[...],
    "tensorstore": lambda path: (
        tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}})
        .result()
        .read()
        .result()
    ),
}


@pytest.mark.parametrize("codec", ["zstd", "lz4", "none"])
@pytest.mark.parametrize("reader", READERS)
def test_stock_readers_read_deltas_and_compacted_layers(url, reader, codec):
    random = np.random.default_rng(0)
    kinds = ["float32", "float16", ml_dtypes.bfloat16, "int64", "uint8", "bool", "complex64"]
    columns = {np.dtype(k).name: (random.random((101, 3)) * 99).astype(k) for k in kinds}
    columns["flat"] = random.random(101)
    ids = np.arange(101) * 7
    store = DeltaStore(url, codec=codec, chunk_bytes=500)
    store.commit({"t": Rows(ids[:50], {k: v[:50] for k, v in columns.items()})}, step=0)
    store.commit({"t": Rows(ids[50:], {k: v[50:] for k, v in columns.items()})}, step=1)
    store.compact()
    full = next(url.glob("layers/2-full-*"))
    (delta,) = set(url.glob("layers/2-*")) - {full}
    for layer, start in ((delta, 50), (full, 0)):
        assert set(zarr.open_group(layer, mode="r")["t"].array_keys()) == {"ids", *columns}
        for name, values in {"ids": ids, **columns}.items():
            found = READERS[reader](layer / "t" / name)
            assert (found.shape, found.tobytes()) == (
                values[start:].shape,
                values[start:].tobytes(),
            )
    metadata = json.loads((full / "t/bfloat16/zarr.json").read_text())
    assert (metadata["data_type"], metadata["attributes"]) == ("uint16", {"dtype": "bfloat16"})


@pytest.mark.parametrize("reader", READERS)
def test_the_default_codec_shrinks_floats_and_stock_readers_read_them(url, reader):
    values = np.random.default_rng(0).normal(size=(20_001, 63)).astype(np.float32)
    version = DeltaStore(url).commit({"t": Rows(np.arange(20_001), {"weight": values})}, step=0)
    assert values.nbytes / version.bytes > 1.19
    assert READERS[reader](next(url.glob("layers/*/t/weight"))).tobytes() == values.tobytes()


@pytest.mark.parametrize("options", [{"codec": "gzip"}, {"chunk_bytes": 0}, {"chunk_bytes": "4M"}])
def test_bad_encoding_options_are_refused(url, options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        DeltaStore(url, **options)
