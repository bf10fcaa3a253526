"""Where the logger writes: metrics.jsonl, TensorBoard, W&B and the console."""
