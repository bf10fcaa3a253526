from scale_bema.pretrain_gpt import main

# Megatron's checkpoint workers import the main module again.
if __name__ == "__main__":
    main()
