"""Low-rank adapters (LoRA; Hu et al. 2022), through peft."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from domainbed_ext.utils import extras

_NAME = "default"
HOW_TO_MERGE = "Merge the adapter first: peft.PeftModel.from_pretrained(base_model, ADAPTER_FOLDER).merge_and_unload()."


def is_adaptable(module: nn.Module) -> bool:
    """Says whether a layer can take an adapter. A subclass cannot, since it may use its weight in another way."""
    return type(module) is nn.Linear or (type(module) is nn.Conv2d and module.groups == 1)


def add(network: nn.Module, names: Sequence[str], rank: int) -> None:
    """Adds adapters of scale 1 to the named layers. They change nothing at first, and are all that trains."""
    extras.require("lora", '"lora_rank"')
    import peft

    # A list would match by suffix.
    pattern = "|".join(name.replace(".", r"\.") for name in names)
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), network, _NAME)
    vars(network).pop("peft_config", None)


def weight(linear: Any) -> Tensor:
    """Returns a linear layer's weight, with its adapter added if it has one."""
    if not hasattr(linear, "lora_A"):
        return linear.weight
    return linear.weight + linear.scaling[_NAME] * linear.lora_B[_NAME].weight @ linear.lora_A[_NAME].weight


def merged_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts a state dict with the adapters that `add` makes to that of the plain network."""
    plain = {key.replace(".base_layer.", "."): value for key, value in state.items() if ".lora_" not in key}
    for key, down in state.items():
        layer, separator, _ = key.partition(".lora_A.")
        if separator:
            up, base = state[key.replace(".lora_A.", ".lora_B.")], plain[f"{layer}.weight"]
            plain[f"{layer}.weight"] = base + (up.flatten(1) @ down.flatten(1)).reshape(base.shape)
    return plain


def merge(model: nn.Module) -> None:
    """Replaces each layer that has an adapter by a plain one that computes the same."""
    adapted: list[tuple[str, Any]] = [(name, part) for name, part in model.named_modules() if hasattr(part, "lora_A")]
    for name, layer in adapted:
        # A copy, since an average shares the weight with its online model.
        merged = layer.weight + layer.get_delta_weight(_NAME)
        layer.base_layer.weight = nn.Parameter(merged.detach(), requires_grad=False)
        model.set_submodule(name, layer.base_layer)
