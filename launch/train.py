"""Fine-tune a model with BEMA, under `deepspeed` or `torchrun`. `--help` lists the flags."""

from scale_bema.train import main

if __name__ == "__main__":
    main()
