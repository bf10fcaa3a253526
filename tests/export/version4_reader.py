"""Run under Transformers 4.57: what it computes from each model folder in the folder given."""

import sys
from pathlib import Path

import torch
import transformers

assert transformers.__version__.startswith("4.57."), transformers.__version__

root, results = Path(sys.argv[1]), {}
tokens = torch.load(root / "tokens.pt")
for folder in (root / "exports").iterdir():
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    model, info = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), (folder, info)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = model(tokens, labels=tokens).logits.detach()
    results[folder.name] = logits, tokenizer("a<|end|>b").input_ids, tokenizer.eos_token
torch.save(results, root / "results.pt")
