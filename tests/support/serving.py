"""TorchRec's own quantized copies of a model, and what they answer."""

import copy

import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor, quant
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.quant.embedding_modules import (
    MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS,
    QuantManagedCollisionEmbeddingCollection,
)

from tests.support.recommender import ROWS

DTYPES = {
    "int8": torch.qint8,
    "int4": torch.quint4x2,
    "int2": torch.quint2x4,
    "fp16": torch.float16,
}
MAPPING = {
    EmbeddingBagCollection: quant.EmbeddingBagCollection,
    EmbeddingCollection: quant.embedding_modules.EmbeddingCollection,
    ManagedCollisionEmbeddingCollection: QuantManagedCollisionEmbeddingCollection,
}


def quantized(model, precision, plan=None):
    """`plan` makes a sharding plan for two devices out of the quantized model."""
    mapping = {f"{kind.__module__}.{kind.__name__}": to for kind, to in MAPPING.items()}
    model = copy.deepcopy(model).eval()
    model = quantize_inference_model(model, mapping, quantization_dtype=DTYPES[precision])
    if plan is None:
        return model
    set_propogate_device(True)  # Or else TorchRec sends the input to a GPU.
    # By default it would look for a scale and a bias, which fp16 has not.
    sharders = [QuantEmbeddingBagCollectionSharder(), QuantEmbeddingCollectionSharder()]
    setattr(model.sparse, MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS, precision != "fp16")
    return shard_quant_model(
        model, 2, "cpu", "cpu", sharders, sharding_plan=plan(model, precision)
    )[0]


def answers(model):
    """What the model makes of every row of every table, and its dense state."""
    ids = torch.cat([torch.arange(max(ROWS.values())) % rows for rows in ROWS.values()])
    with torch.no_grad():
        found = model.sparse(
            KeyedJaggedTensor(["f0", "f1", "f2"], ids, lengths=torch.ones_like(ids))
        )
    found = (
        found.to_dict()
        if hasattr(found, "length_per_key")
        else {k: v.values() for k, v in found.items()}
    )
    vectors = {key: value + 0.0 for key, value in found.items()}  # Shards add their zeros to -0.0.
    return [vectors, copy.deepcopy(dict(model.head.state_dict()))]
