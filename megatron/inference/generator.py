"""transformers' `generate` for any GPTModel, including those that no transformers class describes."""

from functools import wraps
from typing import Any

from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from megatron.errors import UsageError
from megatron.inference.agreement import one_generation
from megatron.inference.assistants import same_assistant_on_all_ranks
from megatron.inference.body import Body, Head
from megatron.inference.caches import without_static_cache
from megatron.inference.longrope import chunks_as_one_prompt
from megatron.inference.loop_choice import with_own_loop
from megatron.inference.reuse import generating
from megatron.model import GPTModel


class GeneratorBase(PreTrainedModel, GenerationMixin):
    """What `generate` needs to know of a model. A subclass supplies `forward`."""

    base_model_prefix = "body"

    def __init__(self, gpt: GPTModel) -> None:
        if gpt.mesh.pp > 1:
            raise UsageError(f"generation is split by TP alone, but the model is on {gpt.mesh}")
        sizes = {name: getattr(gpt.config, name) for name in ("vocab_size", "hidden_size", "num_attention_heads")}
        if gpt.config.learned_positions:
            sizes["max_position_embeddings"] = gpt.config.max_position_embeddings
        super().__init__(PreTrainedConfig(**sizes, num_hidden_layers=gpt.config.num_layers))
        self.config.use_cache = True  # the constructor drops it, as a setting of generation
        self.body, self.lm_head = Body(gpt, self.config), Head(gpt)
        self.ranks = gpt.mesh.tp_group
        self.eval()

    def get_input_embeddings(self) -> nn.Module:
        return self.body.get_input_embeddings()


class Generator(GeneratorBase):
    """Under TP, every rank makes the same calls and gets the same results."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "token_type_ids": token_type_ids}
        result = self.body(input_ids, inputs_embeds=inputs_embeds, **inputs, return_dict=True, **options)
        hidden, *rest = result.values()
        cache = rest[0] if rest and not isinstance(rest[0], tuple) else None
        output = CausalLMOutputWithPast(None, self.lm_head(hidden[:, -logits_to_keep:]), cache, result.hidden_states)
        return output.to_tuple() if return_dict is False else output

    @wraps(GenerationMixin.prepare_inputs_for_generation)  # `generate` reads the signature
    def prepare_inputs_for_generation(self, input_ids: Tensor, **inputs: Any) -> Any:
        limit = self.body.rereads_after
        name = "cache" if "cache" in inputs else "past_key_values"
        cache: Cache | None = inputs.get(name)
        if limit is not None and cache is not None and 0 < cache.get_seq_length() <= limit < input_ids.size(1):
            inputs |= {name: None, "next_sequence_length": None}
        return super().prepare_inputs_for_generation(input_ids, **inputs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        empty_result = without_prompts(args, kwargs)
        if empty_result is not None:
            return empty_result
        # No rank waits for another's weights, whatever ZeRO does to other models in this process.
        kwargs = without_static_cache(self, args, kwargs) | {"synced_gpus": False}
        if type(self) is Generator:
            kwargs = with_own_loop(self, self.body, self.lm_head, args, kwargs)
        with (
            one_generation(self.ranks),
            same_assistant_on_all_ranks(self.ranks, kwargs),
            chunks_as_one_prompt(self, self.body.gpt.config, args, kwargs),
            generating(),
        ):
            return super().generate(*args, **kwargs)


def without_prompts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | GenerateDecoderOnlyOutput | None:
    """The result of a `generate` on a batch of no rows, on which transformers fails; None for any other call."""
    prompts = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    if prompts is None or len(prompts):
        return None
    wants_dict = getattr(kwargs.get("generation_config"), "return_dict_in_generate", False)
    return GenerateDecoderOnlyOutput(prompts) if kwargs.get("return_dict_in_generate", wants_dict) else prompts
