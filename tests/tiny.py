"""Tiny random models of the real classes, saved as the published ones are."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from checkpoint.config import FULL, SLIDING, DrafterConfig
from checkpoint.drafter import new_drafter

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|spare|>"]
VOCAB = len(SPECIAL) + 256
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = dict(
    vocab_size=VOCAB, hidden_size=32, num_hidden_layers=4, num_attention_heads=4, max_position_embeddings=1024,
    bos_token_id=1, eos_token_id=2, pad_token_id=0, initializer_range=0.2,
)  # fmt: skip
LLAMA = dict(COMMON, intermediate_size=48, num_key_value_heads=2, head_dim=16)
WINDOWS = dict(use_sliding_window=True, sliding_window=6, max_window_layers=2)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
HYBRID = dict(
    LLAMA, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=12,
    rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
)  # fmt: skip
GEMMA = dict(LLAMA, sliding_window=6, layer_types=["sliding_attention", "full_attention"] * 2)
EYES = dict(hidden_size=16, intermediate_size=16)
QWEN_EYES = dict(EYES, depth=1, num_heads=2, out_hidden_size=32)

CONFIGS = {
    "llama": dict(LLAMA, tie_word_embeddings=False),
    "mistral": dict(LLAMA, sliding_window=6),
    "qwen2": dict(LLAMA, **WINDOWS),
    "qwen3": dict(LLAMA, **WINDOWS),
    "qwen3_moe": dict(LLAMA, **EXPERTS, use_sliding_window=True, sliding_window=6),
    "gemma3_text": dict(GEMMA, final_logit_softcapping=5.0, tie_word_embeddings=False),
    "gpt2": COMMON,
    # These are published inside a multimodal wrapper.
    "gemma3": dict(text_config=GEMMA, vision_config=dict(EYES, num_hidden_layers=1, num_attention_heads=2)),
    "qwen3_5": dict(text_config=HYBRID, vision_config=QWEN_EYES),
    "qwen3_5_moe": dict(
        text_config=dict(HYBRID, **EXPERTS, shared_expert_intermediate_size=16), vision_config=QWEN_EYES
    ),
}


def byte_tokenizer():
    vocab = {token: i for i, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHATML
    )


def save_target(folder, family="llama", **overrides):
    torch.manual_seed(0)
    settings = {**(CONFIGS | OTHERS).get(family, LLAMA), **overrides}
    auto = transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # a long memory, so that a wrong recurrent state shows
                parameter.uniform_(-4, 0)
            elif parameter.ndim == 1:  # norms and biases start at 0 or 1, where leaving one out does not show
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.generation_config.eos_token_id = [2, 0]
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def greedy(target, prompt, max_new_tokens):
    """The oracle: transformers' own `generate`."""
    ids = torch.tensor([prompt], device=target.device)
    output = target.model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=0
    )
    return output[0, len(prompt) :].tolist()


def random_drafter(target, seed=0, **choices):
    """Two layers, one of them sliding, with no weight left at a value that would hide a fault."""
    torch.manual_seed(seed)
    shape = dict(block_size=5, layer_types=[SLIDING, FULL], sliding_window=7, num_attention_heads=4, head_dim=8)
    drafter = new_drafter(DrafterConfig.for_target(target, **shape | dict(num_key_value_heads=2) | choices), target)
    with torch.no_grad():
        for parameter in drafter.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return drafter.to(target.device).eval()


def random_ids(length, seed=0):
    return torch.randint(len(SPECIAL), VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def overfit(drafter, prompt, answer, steps=150):
    """Train on this one text until the drafter knows it."""
    ids = torch.tensor([prompt + answer], device=drafter.target.device)
    states = drafter.target.hidden_states(ids, drafter.config.target_layer_ids)
    optimizer = torch.optim.Adam(drafter.train().parameters(), 1e-2)
    for _ in range(steps):
        drafter(*states, ids, torch.arange(ids.shape[1])[None] >= len(prompt))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    return drafter.eval()


def text(rounds):
    return [token for tokens in rounds for token in tokens]


# Families that only the check at load lets in. Their windows are longer than its texts.
LONG_WINDOWS = dict(GEMMA, sliding_window=12)
MIXED = dict(LLAMA, num_local_experts=4, num_experts_per_tok=2)
OTHERS = {
    "gemma2": dict(LONG_WINDOWS, attn_logit_softcapping=0.5, final_logit_softcapping=5.0),
    "gemma4": dict(
        text_config=dict(
            LONG_WINDOWS, global_head_dim=32, num_kv_shared_layers=2, vocab_size_per_layer_input=VOCAB,
            hidden_size_per_layer_input=8, final_logit_softcapping=5.0,
        ),
    ),
    "gpt_oss": dict(MIXED, sliding_window=12, rope_parameters=dict(rope_type="default", rope_theta=1e4)),
    "glm4_moe": dict(LLAMA, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "deepseek_v3": dict(
        COMMON, intermediate_size=48, num_key_value_heads=4, first_k_dense_replace=4, kv_lora_rank=8, q_lora_rank=8,
        qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8,
    ),
    "granite": dict(LLAMA, logits_scaling=4.0, embedding_multiplier=3.0),
    "cohere": dict(LLAMA, logit_scale=0.25),
    "mixtral": dict(MIXED, sliding_window=12),
    "mistral3": dict(
        text_config=dict(LLAMA, model_type="mistral"),
        vision_config=dict(EYES, model_type="pixtral", num_hidden_layers=1, num_attention_heads=2, head_dim=8),
    ),
}  # fmt: skip
