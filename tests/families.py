"""Small random models of many Hugging Face families, rows for each, and the plain reference."""

import copy

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

WORDS = 23
BERT = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "initializer_range": 0.3,
}
LLAMA = BERT | {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GPT2 = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
GPT2 |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
BART = {"vocab_size": WORDS, "d_model": 8, "init_std": 0.3} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 12))
}
T5 = {"vocab_size": WORDS, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
WHISPER = BART | {"num_mel_bins": 4, "max_source_positions": 5, "decoder_start_token_id": 1}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WAV2VEC = BERT | {"conv_dim": [4], "conv_stride": [4], "conv_kernel": [6], "pad_token_id": 0}
WAV2VEC |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
EXPERTS = LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2}


def text(i, least=4):
    return torch.randint(3, WORDS, (least + 5 * i % 7,))


def causal(i):
    ids = text(i)
    return {"input_ids": ids, "labels": torch.where(torch.arange(len(ids)) < i % 3, -100, ids)}


def masked(i):
    hidden = torch.arange(len(ids := text(i))) % 3 == i % 3
    return {"input_ids": torch.where(hidden, 2, ids), "labels": torch.where(hidden, ids, -100)}


def pair(i):
    return {"input_ids": text(i), "labels": text(i + 1, 2)}


def label(make):
    return lambda i: {"input_ids": text(i), "labels": make(i)}


def tags(i):
    return {"input_ids": (ids := text(i)), "labels": ids % 2}


def span(i):
    start = torch.tensor(i % 3)
    return {"input_ids": text(i), "start_positions": start, "end_positions": start + 1}


def image(i):
    return {"pixel_values": torch.randn(3, 8, 8), "labels": torch.tensor(i % 2)}


def audio(make):
    return lambda i: {"input_values": torch.randn(40 + 8 * (i % 3)), "labels": make(i)}


def speech(i):
    return {"input_features": torch.randn(4, 10), "labels": text(i)}


def parity(i):
    return torch.tensor(i % 2)


FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", GPT2, causal),
    "gpt2 classes": ("GPT2ForSequenceClassification", GPT2 | {"pad_token_id": 0}, label(parity)),
    "gpt2 without a pad": ("GPT2ForSequenceClassification", GPT2, label(parity)),
    "llama": ("LlamaForCausalLM", LLAMA, causal),
    "neox": ("GPTNeoXForCausalLM", BERT | {"hidden_size": 16}, causal),
    "opt": ("OPTForCausalLM", BERT | {"ffn_dim": 12, "word_embed_proj_dim": 8}, causal),
    "gemma2": ("Gemma2ForCausalLM", LLAMA | {"head_dim": 4}, causal),
    "mamba": ("MambaForCausalLM", BERT | {"state_size": 2}, causal),
    "mixtral": ("MixtralForCausalLM", EXPERTS, causal),
    "mixtral, balanced": ("MixtralForCausalLM", EXPERTS | {"output_router_logits": True}, causal),
    "bert masked": ("BertForMaskedLM", BERT, masked),
    "bert answers": ("BertForQuestionAnswering", BERT, span),
    "bert flags": ("BertForSequenceClassification", BERT, label(lambda i: torch.rand(2).round())),
    "roberta tags": ("RobertaForTokenClassification", BERT, tags),
    "electra values": (
        "ElectraForSequenceClassification",
        BERT | {"num_labels": 1, "embedding_size": 6},
        label(lambda i: torch.tensor(float(i % 2))),
    ),
    "t5": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}, pair),
    "bart": ("BartForConditionalGeneration", BART, pair),
    "whisper": ("WhisperForConditionalGeneration", WHISPER, speech),
    "vit": ("ViTForImageClassification", BERT | {"image_size": 8, "patch_size": 4}, image),
    "wav2vec2 classes": ("Wav2Vec2ForSequenceClassification", WAV2VEC, audio(parity)),
    "wav2vec2 ctc": ("Wav2Vec2ForCTC", WAV2VEC, audio(lambda i: text(i, 2)[:3])),
}


def build(name, count=8, **sizes):
    """A model and its rows."""
    torch.manual_seed(0)
    kind, settings, row = FAMILIES[name]
    kind = getattr(hf, kind)
    return kind(kind.config_class(**settings | sizes)), [row(i) for i in range(count)]


def padded(rows, side="right", pad=0):
    """A collator as a tokenizer's."""
    rows = [row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in rows]
    fills = {"input_ids": pad, "attention_mask": 0, "labels": -100}
    return {
        key: pad_sequence([row[key] for row in rows], True, fills[key], side)
        if value.ndim and not value.is_floating_point()
        else torch.stack([row[key] for row in rows])
        for key, value in rows[0].items()
    }


def own_loss(model, batch):
    return model(**batch).loss


def gradients(model, rows, loss=own_loss):
    """Of each row alone, by plain autograd in float64: (rows, parameters)."""
    model = copy.deepcopy(model).double().eval()
    if hasattr(getattr(model, "config", None), "num_local_experts"):
        model.set_experts_implementation("eager")  # the grouped product has no float64
    parameters, found = [p for p in model.parameters() if p.requires_grad], []
    for row in rows:
        batch = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t: t.double() if t.is_floating_point() else t,
            default_collate([row]),
        )
        parts = torch.autograd.grad(loss(model, batch), parameters, materialize_grads=True)
        found.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(found)


def tangent_scores(model, rows, loss=own_loss):
    """With the first three rows as the queries."""
    each = gradients(model, rows, loss)
    return each[:3] @ each.T / len(rows)
