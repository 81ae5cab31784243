"""Small models of many families, each with a batch. As a script, it compares those named, or all, with PyTorch."""

import sys

import pytest
from imported import check_module, torch

import mpipar as mp

hf = pytest.importorskip("transformers")
nn = torch.nn

ROWS, LENGTH, WORDS = 3, 10, 61
IDS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCKS = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = BLOCKS | {"num_key_value_heads": 2}
BOTH_SIDES = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 44}.items()
}
STAGES = {"depths": [1, 2], "num_stages": 2}
WAVES = {"conv_dim": (8, 8), "conv_kernel": (5, 3), "conv_stride": (3, 2), "num_conv_pos_embeddings": 6}
WAVES |= {"num_conv_pos_embedding_groups": 2, "classifier_proj_size": 12}


def words(length=LENGTH):
    return torch.randint(3, WORDS, (ROWS, length))


def sentences():
    return {"input_ids": words(), "attention_mask": (torch.arange(LENGTH) < torch.tensor([[LENGTH], [6], [4]])).long()}


def language():
    return sentences() | {"labels": words()}


def translation():
    return sentences() | {"labels": words(7)}


def labels():
    return {"labels": torch.tensor([1, 0, 1])}


def classified():
    return sentences() | labels()


def spans():
    return sentences() | {"start_positions": torch.tensor([1, 0, 2]), "end_positions": torch.tensor([3, 2, 3])}


def pixels():
    return {"pixel_values": torch.randn(ROWS, 3, 32, 32)}


def pictures():
    return pixels() | labels()


def segments():
    return pixels() | {"labels": torch.randint(0, 2, (ROWS, 32, 32))}


def captions():
    return pixels() | sentences() | {"return_loss": True}


def sounds():
    return {"input_values": torch.randn(ROWS, 90)} | labels()


def spectra():
    return {"input_features": torch.randn(ROWS, 8, 20), "labels": words(7)}


TWO_TOWERS = {"text_config": BLOCKS | IDS, "vision_config": BLOCKS | {"image_size": 32, "patch_size": 8}}
PATCHES = BLOCKS | {"image_size": 32, "patch_size": 8}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True}

TRANSFORMERS = {
    "LlamaForCausalLM": (GROUPED | {"tie_word_embeddings": True}, language),
    "MistralForCausalLM": (GROUPED | {"sliding_window": 4}, language),
    "Qwen2ForCausalLM": (GROUPED, language),
    "Qwen3ForCausalLM": (GROUPED | {"head_dim": 8}, language),
    "Gemma2ForCausalLM": (GROUPED | {"head_dim": 8, "sliding_window": 4}, language),
    "Gemma3ForCausalLM": (GROUPED | {"head_dim": 8, "sliding_window": 4}, language),
    "Phi3ForCausalLM": (GROUPED, language),
    "GPT2LMHeadModel": ({"n_embd": 32, "n_layer": 2, "n_head": 4}, language),
    "GPTNeoXForCausalLM": (BLOCKS, language),
    "GPTJForCausalLM": ({"n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4}, language),
    "OPTForCausalLM": (BLOCKS | {"ffn_dim": 44, "word_embed_proj_dim": 16}, language),
    "BloomForCausalLM": ({"hidden_size": 32, "n_layer": 2, "n_head": 4}, language),
    "FalconForCausalLM": ({"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}, language),
    "MixtralForCausalLM": (EXPERTS | {"num_local_experts": 4}, language),
    "MambaForCausalLM": ({"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1}, language),
    "BertForMaskedLM": (BLOCKS, language),
    "RobertaForTokenClassification": (BLOCKS | {"num_labels": WORDS}, language),
    "DistilBertForQuestionAnswering": ({"dim": 32, "hidden_dim": 44, "n_layers": 2, "n_heads": 4}, spans),
    "AlbertForSequenceClassification": (BLOCKS | {"embedding_size": 16}, classified),
    "ElectraForSequenceClassification": (BLOCKS | {"embedding_size": 16}, classified),
    "DebertaV2ForMaskedLM": (
        BLOCKS | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 4},
        language,
    ),
    "MPNetForMaskedLM": (BLOCKS, language),
    "ModernBertForMaskedLM": (BLOCKS | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}, language),
    "XLNetForSequenceClassification": ({"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 44}, classified),
    "T5ForConditionalGeneration": (
        {"d_model": 32, "d_kv": 8, "d_ff": 44, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
        translation,
    ),
    "BartForConditionalGeneration": (BOTH_SIDES, translation),
    "MarianMTModel": (BOTH_SIDES | {"decoder_start_token_id": 0}, translation),
    "ViTForImageClassification": (PATCHES, pictures),
    "Dinov2ForImageClassification": (PATCHES | {"image_size": 48}, pictures),
    "BeitForImageClassification": (PATCHES | {"use_relative_position_bias": True}, pictures),
    "SwinForImageClassification": (
        {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
        pictures,
    ),
    "ConvNextV2ForImageClassification": (STAGES | {"hidden_sizes": [8, 16]}, pictures),
    "ResNetForImageClassification": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}, pictures),
    "RegNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "groups_width": 8},
        pictures,
    ),
    "MobileNetV2ForImageClassification": ({"depth_multiplier": 0.25, "image_size": 32}, pictures),
    "EfficientNetForImageClassification": (
        {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320, "image_size": 32},
        pictures,
    ),
    "SegformerForSemanticSegmentation": (
        {
            "hidden_sizes": [8, 8, 16, 16],
            "depths": [1] * 4,
            "num_attention_heads": [1, 1, 2, 2],
            "decoder_hidden_size": 8,
        },
        segments,
    ),
    "CLIPModel": (TWO_TOWERS | {"projection_dim": 16}, captions),
    "SiglipModel": (TWO_TOWERS, captions),
    "WhisperForConditionalGeneration": (
        BOTH_SIDES | {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1},
        spectra,
    ),
    "Wav2Vec2ForSequenceClassification": (BLOCKS | WAVES, sounds),
    "HubertForSequenceClassification": (BLOCKS | WAVES, sounds),
    "WavLMForSequenceClassification": (BLOCKS | WAVES, sounds),
    "ASTForAudioClassification": (
        BLOCKS | {"num_mel_bins": 16, "max_length": 24, "patch_size": 8, "frequency_stride": 4, "time_stride": 4},
        lambda: {"input_values": torch.randn(ROWS, 24, 16)} | labels(),
    ),
}
"""For each class, its settings and what makes a batch."""


def built(name, **settings):
    """The model in eval mode, since the two systems draw different dropout masks, and a batch."""
    torch.manual_seed(0)
    own, batch = TRANSFORMERS[name]
    cls = getattr(hf, name)
    reads_words = "vocab_size" in vars(cls.config_class())
    return cls(cls.config_class(**IDS if reads_words else {}, **own | settings)).eval(), batch()


def check_architecture(name, run=lambda f: f):
    module, batch = built(name)
    check_module(module, run=run, tolerance=2e-4, **batch)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or TRANSFORMERS:
        for run in lambda f: f, mp.jit:
            check_architecture(name, run)
        mp.print(f"{name} agrees on {mp.world_size()} ranks")
