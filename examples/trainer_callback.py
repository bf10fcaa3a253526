"""BEMA under the Transformers Trainer, on a tiny model that needs no download.

python examples/trainer_callback.py OUTPUT_DIR
"""

import sys

import torch
from transformers import (
    DataCollatorForLanguageModeling,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
    set_seed,
)

from scale_bema import BEMACallback
from scale_bema.data.embedded import embedded_texts, embedded_tokenizer


def main(output_dir: str) -> None:
    set_seed(0)
    tokenizer = embedded_tokenizer()
    examples = [tokenizer(text) for text in embedded_texts()[:272]]
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    trainer = Trainer(
        LlamaForCausalLM(config),
        TrainingArguments(
            output_dir,
            max_steps=60,
            per_device_train_batch_size=4,
            learning_rate=1e-2,
            lr_scheduler_type="constant",
            use_cpu=not torch.accelerator.is_available(),
        ),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=examples[32:],
        eval_dataset=examples[:32],
        processing_class=tokenizer,
        callbacks=[BEMACallback(update_freq="auto")],
    )
    trainer.train()  # writes the weights to ship to OUTPUT_DIR/bema
    metrics = trainer.evaluate()
    print(f"live loss: {metrics['eval_loss']:.4f}")
    print(f"bema loss: {metrics['eval_bema_loss']:.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
