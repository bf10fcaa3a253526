"""DeepSpeed: the adapter for the hook, and the learner for the trainer."""
