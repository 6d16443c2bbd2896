"""Fine-tuning on conversations: the tasks that the `finetune` command gives to the training loop."""
