"""Small released CLIPs in diffusers' layout, with every tensor random."""

import json
from string import ascii_lowercase

import torch
import transformers

WIDTH, POSITIONS = 8, 12
TOWER = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def randomised(module):
    for weight in module.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return module.eval()


def write_towers(folder, text=True, image=True):
    """As in Karlo's tokenizer, the padding is id 0, which is also "!"."""
    torch.manual_seed(0)
    symbols = ["!", *ascii_lowercase]
    tokens = [*symbols, *(f"{each}</w>" for each in symbols), "<|startoftext|>", "<|endoftext|>"]
    sizes = {"vocab_size": len(tokens), "max_position_embeddings": POSITIONS, "eos_token_id": 2}
    config = transformers.CLIPTextConfig(**TOWER, **sizes, projection_dim=WIDTH, bos_token_id=0)
    text_tower = randomised(transformers.CLIPTextModelWithProjection(config))
    config = transformers.CLIPVisionConfig(**TOWER, image_size=32, patch_size=16, projection_dim=WIDTH)
    image_tower = randomised(transformers.CLIPVisionModelWithProjection(config))
    if text:
        text_tower.save_pretrained(folder / "text_encoder")
        (folder / "tokenizer").mkdir()
        files = {
            "vocab.json": json.dumps({token: number for number, token in enumerate(tokens)}),
            "merges.txt": "#version: 0.2\n",
            "tokenizer_config.json": json.dumps({"pad_token": "!", "model_max_length": POSITIONS}),
        }
        for name, content in files.items():
            (folder / "tokenizer" / name).write_text(content)
    if image:
        image_tower.save_pretrained(folder / "image_encoder")
        transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder / "feature_extractor")
    return folder
