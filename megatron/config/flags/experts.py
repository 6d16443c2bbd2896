"""The flags of a mixture of experts. Those that Megatron-DeepSpeed has keep its defaults."""

from megatron.config.flags.features import SWITCH
from megatron.config.flags.rows import built, no_op, refused

# fmt: off
EXPERTS = (
    built("--num-experts", "Experts in place of the MLP: one number, or one for each expert layer. With 1 the model "
          "is dense, and the other flags of this section have no effect", default=[1], nargs="+"),
    built("--expert-interval", "Every Nth layer has experts: with 2, layers 1, 3, 5 and so on, counted from 0"),
    built("--layers-without-experts", "Layers, counted from 0, that keep their plain MLP all the same"),
    built("--topk", "Experts for each token. Above 1, their probabilities are divided by their sum"),
    built("--moe-router-pre-softmax", "Weigh a token's experts by their probabilities as they are"),
    built("--moe-ffn-hidden-size", "Width of an expert, if not --ffn-hidden-size"),
    built("--moe-shared-expert-intermediate-size", "Add an expert of this width that every token takes"),
    built("--moe-shared-expert-gate", "Multiply the shared expert's output by a learned gate"),
    built("--mlp-type", "`residual` mixes the experts' output with a plain MLP's, by learned weights", choices=None),
    built("--moe-loss-coeff", "Multiplies the balance loss"),
    built("--moe-expert-parallel-size", "Ranks that split each layer's experts (EP). They are some of the "
          "data-parallel, Ulysses and context-parallel ranks"),
    built("--disable-moe-token-dropping", "No capacity limit: an expert takes every token that chooses it",
          dest="moe_token_dropping", default=True),
    built("--moe-train-capacity-factor", "An expert's capacity in training, over an even share of a rank's tokens"),
    built("--moe-eval-capacity-factor", "The same in evaluation"),
    built("--moe-min-capacity", "The least capacity, in tokens"),
    built("--disable-moe-top2-2nd-expert-sampling", "With --topk 2, take the second best expert and do not draw one",
          dest="moe_top2_2nd_expert_sampling", default=True),
    no_op("--create-moe-param-group", False, "The optimizer always knows which parameters are experts"),
    no_op("--use-tutel", False, "Tokens are always sorted by expert"),
    no_op("--enable-expert-tensor-parallelism", False, "Tensor parallelism always splits the experts too"),
    refused("--num-experts-switch", int, SWITCH),
)
# fmt: on
