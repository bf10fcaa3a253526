"""Wrote `out` beside it, run in an empty folder against scale_bema at commit b974336.

Of the checkpoints, `checkpoint-5` (without training_args.bin) was kept. `power-at-9` is what
`callback.bema.export(..., "power")` then wrote. Given a checkpoint, it resumes from there.
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from scale_bema import BEMACallback

torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(8, (48, 6))]
arguments = TrainingArguments(
    "out",
    max_steps=9,
    save_steps=5,
    eval_strategy="steps",
    eval_steps=5,
    load_best_model_at_end=True,
    per_device_train_batch_size=2,
    learning_rate=1e-2,
    lr_scheduler_type="constant",
    report_to="none",
    use_cpu=True,
)
callback = BEMACallback(update_freq=2, update_after=1, lag=3)
data = {"train_dataset": rows[:32], "eval_dataset": rows[32:]}
trainer = Trainer(model, arguments, callbacks=[callback], **data)
trainer.train(resume_from_checkpoint=sys.argv[1] if sys.argv[1:] else None)
