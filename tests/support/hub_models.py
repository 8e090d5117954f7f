"""A small random model of each Hugging Face family, in the form in which its checkpoints are published."""

import json
import string

import torch

FAMILIES = ["dinov2", "dinov2_with_registers", "vit", "clip", "siglip", "resnet"]
LATER_FAMILIES = ["dinov3_vit", "convnext", "dinov3_convnext"]
# The blocks of these families are not known, so they train as a whole.
WHOLE = ["swin", "regnet", "deit"]
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
_TOWER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
_VISION = _TOWER | {"image_size": 24, "patch_size": 2}
_TEXT = _TOWER | {"vocab_size": 80, "num_hidden_layers": 1, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_STAGES = {"hidden_sizes": [8, 8, 16], "depths": [1, 1, 1]}
_SETTINGS = {
    "dinov3_vit": _VISION | {"num_register_tokens": 2},
    "convnext": _STAGES | {"num_stages": 3, "patch_size": 2},
    "dinov3_convnext": _STAGES,
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2, "patch_size": 2},
    "regnet": _STAGES | {"embedding_size": 8, "groups_width": 8},
}


def make(family, seed=0):
    """Returns a small model of a family with random weights."""
    import transformers

    torch.manual_seed(seed)
    if family in ("clip", "siglip"):
        config = transformers.AutoConfig.for_model(family, vision_config=_VISION, text_config=_TEXT)
    elif family == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 1, 1])
    else:
        config = transformers.AutoConfig.for_model(family, **_SETTINGS.get(family, _VISION))
    kind = transformers.AutoModelForImageClassification if family in ("vit", "resnet") else transformers.AutoModel
    return shaken(kind.from_config(config)).eval()


@torch.no_grad()
def shaken(model):
    """Adds noise to every parameter. A new model's zero biases and identity norms would hide their misuse."""
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def save(family, folder, seed=0):
    """Writes such a model and its image settings to a folder, and returns the folder."""
    with torch.random.fork_rng(devices=[]):
        make(family, seed).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    if family in ("clip", "siglip"):
        _tokenizer(family, folder).save_pretrained(folder)
    return folder


def _tokenizer(family, folder):
    """Returns a tokenizer of the family's own class, whose tokens are single characters."""
    import sentencepiece
    import transformers

    characters = string.ascii_lowercase + string.digits + "."
    if family == "clip":
        tokens = ["<|startoftext|>", "<|endoftext|>", *characters, *(f"{last}</w>" for last in characters)]
        return transformers.CLIPTokenizer({token: number for number, token in enumerate(tokens)}, merges=[])
    with (folder / "spiece.model").open("wb") as file:
        options = {"model_type": "char", "eos_id": 1, "unk_id": 2, "bos_id": -1, "pad_id": 0, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([characters]), model_writer=file, **options)
    return transformers.SiglipTokenizer(str(folder / "spiece.model"))


def reference_features(family, x):
    """Returns the features that transformers' own forward pass gives."""
    model = make(family)
    if family == "resnet":
        return model.resnet(x).pooler_output.flatten(1)
    if family == "vit":
        return model.vit(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    if family in ("clip", "siglip"):
        return model.vision_model(x, interpolate_pos_encoding=True).pooler_output
    if family == "deit":
        return model(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    return model(x).pooler_output.flatten(1)
