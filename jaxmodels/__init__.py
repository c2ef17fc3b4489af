"""Hugging Face checkpoints as pure Flax modules, tensor-parallel on any JAX mesh.

The names in `__all__` are the public API. Each is imported on first use, so importing the
package is quick and leaves JAX untouched.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxmodels.analysis.analyze import analyze as analyze
    from jaxmodels.analysis.graph_picture import plot_graph as plot_graph
    from jaxmodels.analysis.planning.picture import plot_plan as plot_plan
    from jaxmodels.analysis.planning.plan import plan as plan
    from jaxmodels.analysis.sharding_picture import plot_sharding as plot_sharding
    from jaxmodels.analysis.verifying.verify import verify as verify
    from jaxmodels.checkpoints.images import load_images as load_images
    from jaxmodels.checkpoints.loading import load as load
    from jaxmodels.checkpoints.magma import load_magma as load_magma
    from jaxmodels.checkpoints.peft import load_lora as load_lora
    from jaxmodels.checkpoints.peft import save_lora as save_lora
    from jaxmodels.checkpoints.saving import save as save
    from jaxmodels.checkpoints.tokenizer import load_tokenizer as load_tokenizer
    from jaxmodels.errors import JaxModelsError as JaxModelsError
    from jaxmodels.inference.completion import Completion as Completion
    from jaxmodels.inference.generator import Generator as Generator
    from jaxmodels.inference.sampling import Sampling as Sampling
    from jaxmodels.inference.steps import decode_step as decode_step
    from jaxmodels.inference.steps import prefill as prefill
    from jaxmodels.inference.tasks.answering import answer as answer
    from jaxmodels.inference.tasks.classification import classify as classify
    from jaxmodels.inference.tasks.embedding import embed as embed
    from jaxmodels.inference.tasks.fill_mask import fill_mask as fill_mask
    from jaxmodels.inference.tasks.scoring import score as score
    from jaxmodels.layers.attention import Attention as Attention
    from jaxmodels.layers.embedding import Embedding as Embedding
    from jaxmodels.layers.feed_forward import FeedForward as FeedForward
    from jaxmodels.layers.feed_forward import GatedFeedForward as GatedFeedForward
    from jaxmodels.layers.linear import Linear as Linear
    from jaxmodels.layers.norms import LayerNorm as LayerNorm
    from jaxmodels.layers.norms import RMSNorm as RMSNorm
    from jaxmodels.layers.serialized.linear import SerializedLinear as SerializedLinear
    from jaxmodels.layers.serialized.loss import (
        serialized_cross_entropy as serialized_cross_entropy,
    )
    from jaxmodels.layers.serialized.split import SerializedEmbedding as SerializedEmbedding
    from jaxmodels.layers.serialized.split import SplitProjection as SplitProjection
    from jaxmodels.models.bert.config import BertConfig as BertConfig
    from jaxmodels.models.bert.heads import BertForMaskedLM as BertForMaskedLM
    from jaxmodels.models.bert.heads import BertForPreTraining as BertForPreTraining
    from jaxmodels.models.bert.heads import BertForQuestionAnswering as BertForQuestionAnswering
    from jaxmodels.models.bert.heads import (
        BertForSequenceClassification as BertForSequenceClassification,
    )
    from jaxmodels.models.bert.heads import BertForTokenClassification as BertForTokenClassification
    from jaxmodels.models.bert.model import BertModel as BertModel
    from jaxmodels.models.decoder import CausalLM as CausalLM
    from jaxmodels.models.decoder import Decoder as Decoder
    from jaxmodels.models.gptj.config import GPTJConfig as GPTJConfig
    from jaxmodels.models.gptj.finetuneanon import (
        check_finetuneanon_config as check_finetuneanon_config,
    )
    from jaxmodels.models.gptj.model import GPTJForCausalLM as GPTJForCausalLM
    from jaxmodels.models.gptj.model import GPTJModel as GPTJModel
    from jaxmodels.models.llama.config import LlamaConfig as LlamaConfig
    from jaxmodels.models.llama.model import LlamaForCausalLM as LlamaForCausalLM
    from jaxmodels.models.llama.model import LlamaModel as LlamaModel
    from jaxmodels.models.lora import add_lora as add_lora
    from jaxmodels.models.lora import merge_lora as merge_lora
    from jaxmodels.models.magma.config import MagmaConfig as MagmaConfig
    from jaxmodels.models.magma.model import Magma as Magma
    from jaxmodels.models.resharding import reshard as reshard
    from jaxmodels.sharding.axes import Axis as Axis
    from jaxmodels.sharding.axes import Rules as Rules
    from jaxmodels.sharding.mesh import emulate_devices as emulate_devices
    from jaxmodels.sharding.mesh import make_mesh as make_mesh
    from jaxmodels.training.finetune import finetune as finetune
    from jaxmodels.training.state import TrainState as TrainState
    from jaxmodels.training.step import train_step as train_step
    from jaxmodels.training.trainable import join_trainable as join_trainable
    from jaxmodels.training.trainable import split_trainable as split_trainable

_HOMES = {
    "Attention": "layers.attention",
    "Axis": "sharding.axes",
    "BertConfig": "models.bert.config",
    "BertForMaskedLM": "models.bert.heads",
    "BertForPreTraining": "models.bert.heads",
    "BertForQuestionAnswering": "models.bert.heads",
    "BertForSequenceClassification": "models.bert.heads",
    "BertForTokenClassification": "models.bert.heads",
    "BertModel": "models.bert.model",
    "CausalLM": "models.decoder",
    "Completion": "inference.completion",
    "Decoder": "models.decoder",
    "Embedding": "layers.embedding",
    "FeedForward": "layers.feed_forward",
    "GPTJConfig": "models.gptj.config",
    "GPTJForCausalLM": "models.gptj.model",
    "GPTJModel": "models.gptj.model",
    "GatedFeedForward": "layers.feed_forward",
    "Generator": "inference.generator",
    "JaxModelsError": "errors",
    "LayerNorm": "layers.norms",
    "Linear": "layers.linear",
    "LlamaConfig": "models.llama.config",
    "LlamaForCausalLM": "models.llama.model",
    "LlamaModel": "models.llama.model",
    "Magma": "models.magma.model",
    "MagmaConfig": "models.magma.config",
    "RMSNorm": "layers.norms",
    "Rules": "sharding.axes",
    "Sampling": "inference.sampling",
    "SerializedEmbedding": "layers.serialized.split",
    "SerializedLinear": "layers.serialized.linear",
    "SplitProjection": "layers.serialized.split",
    "TrainState": "training.state",
    "add_lora": "models.lora",
    "analyze": "analysis.analyze",
    "answer": "inference.tasks.answering",
    "check_finetuneanon_config": "models.gptj.finetuneanon",
    "classify": "inference.tasks.classification",
    "decode_step": "inference.steps",
    "embed": "inference.tasks.embedding",
    "emulate_devices": "sharding.mesh",
    "fill_mask": "inference.tasks.fill_mask",
    "finetune": "training.finetune",
    "join_trainable": "training.trainable",
    "load": "checkpoints.loading",
    "load_images": "checkpoints.images",
    "load_lora": "checkpoints.peft",
    "load_magma": "checkpoints.magma",
    "load_tokenizer": "checkpoints.tokenizer",
    "make_mesh": "sharding.mesh",
    "merge_lora": "models.lora",
    "plan": "analysis.planning.plan",
    "plot_graph": "analysis.graph_picture",
    "plot_plan": "analysis.planning.picture",
    "plot_sharding": "analysis.sharding_picture",
    "prefill": "inference.steps",
    "reshard": "models.resharding",
    "save": "checkpoints.saving",
    "save_lora": "checkpoints.peft",
    "score": "inference.tasks.scoring",
    "serialized_cross_entropy": "layers.serialized.loss",
    "split_trainable": "training.trainable",
    "train_step": "training.step",
    "verify": "analysis.verifying.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxmodels' has no attribute {name!r}")
    return getattr(import_module(f"jaxmodels.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
