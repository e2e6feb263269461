"""Merging a PEFT LoRA adapter into its base model."""
