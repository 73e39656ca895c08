"""LoRA adapters for tests, made and saved by PEFT, which also gives the reference answers."""

import peft
import torch
import transformers

from tests.support.models import Reference

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(folder, model, seed=0, std=0.1, dtype=torch.float32, **options):
    """Saves an adapter for the model in the folder `model`. `options` are those of `peft.LoraConfig`.

    PEFT starts B at zero, which would change nothing. `std` suits the tiny model; a real one wants about 0.02.
    """
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    usual = {"task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 16, "target_modules": PROJECTIONS}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**usual | options))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = (std * torch.randn(parameter.shape, generator=generator)).to(dtype)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


class AdaptedReference(Reference):
    """The model with an adapter, as PEFT runs it, in float32."""

    def __init__(self, model, adapter):
        super().__init__(model)
        self.model = peft.PeftModel.from_pretrained(self.model, adapter).eval()
