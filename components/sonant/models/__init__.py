"""Speech encoders, the CTC network and attention decoder, serialization and pretrained checkpoints."""
