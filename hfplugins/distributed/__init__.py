"""The only code that knows how DDP, ZeRO and FSDP2 hold a model."""
