"""Wrote the sample beside it, run in an empty folder against scale_bema 0.1.0 (commit 6e8b9e7).

Of what it left, `checkpoint-5` (without training_args.bin) and the weights in `bema` were kept.
Given a checkpoint as its argument, it resumes from there.
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from scale_bema import BEMACallback

torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 6))]
arguments = TrainingArguments(
    ".",
    max_steps=9,
    save_steps=5,
    per_device_train_batch_size=2,
    learning_rate=1e-2,
    lr_scheduler_type="constant",
    report_to="none",
    use_cpu=True,
)
callback = BEMACallback(update_freq=2, update_after=1, lag=3)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
trainer.train(resume_from_checkpoint=sys.argv[1] if sys.argv[1:] else None)
