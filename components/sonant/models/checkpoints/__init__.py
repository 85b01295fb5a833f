"""Access to the files and tensors of a checkpoint, in a directory or on the Hugging Face Hub."""
