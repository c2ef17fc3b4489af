"""OLD FORM."""

from jaxmodels.modeling import standard_decoder as standard
from jaxmodels.modeling.standard_decoder import STANDARD_NAMES as NAMES
from jaxmodels.models.llama import LlamaForCausalLM, LlamaModel

__all__ = ["NAMES", "LlamaForCausalLM", "LlamaModel"]


class LlamaBlock(standard.PreNormBlock):
    def __init__(self, make, config, index, **options):
        if config.model_type.startswith("qwen3"):
            options["qk_norm_eps"] = config.rms_norm_eps
        self_attn = standard.attention(make, config, index, **options)
        super().__init__(make, config, self_attn, self.feed_forward(make, config, index))

    def feed_forward(self, make, config, index):
        return standard.feed_forward(make, config)


class LlamaLikeDecoder(standard.StandardDecoder[standard.C]):
    block_class = LlamaBlock

    def block(self, make, layer):
        return type(self).block_class(make, self.config, layer)
