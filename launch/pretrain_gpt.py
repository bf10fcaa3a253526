"""Megatron-LM's GPT pre-training with `--bema`, under `torchrun`. `--help` lists the flags."""

from scale_bema.pretrain_gpt import main

if __name__ == "__main__":
    main()
