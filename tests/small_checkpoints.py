"""Small seeded language models as transformers saves them, with PyTorch's logits to compare with."""

import copy
import json

import numpy as np
import small_decoders
import torch
import transformers

SIZES = {
    "vocab_size": small_decoders.VOCABULARY, "bos_token_id": small_decoders.START, "eos_token_id": small_decoders.END,
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 48,
}  # fmt: skip


def write(folder, family="llama", dtype=torch.float32, shard_bytes=1 << 30, **settings):
    """Returns the model in float32. No bias is 0 and no gain is 1, as they would be in a new one."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | settings))
    model, random = transformers.AutoModelForCausalLM.from_config(config), np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        noise = random.standard_normal(parameter.shape)
        values = 1 + 0.3 * noise if "norm" in name else noise / np.sqrt(noise.shape[-1])
        parameter.data = torch.tensor(values * (2 if "embed" in name or "lm_head" in name else 1)).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_bytes)
    text_settings = {"eos_token": "<end>", "chat_template": small_decoders.TEMPLATE, "tokenizer_class": "GPT2Tokenizer"}
    (folder / "tokenizer.json").write_text(json.dumps(small_decoders._tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps(text_settings))
    return model.float().eval()


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def edit_config(folder, **changes):
    """An ellipsis removes a key."""
    entries = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in entries.items() if value is not ...}))
