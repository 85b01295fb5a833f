"""Ray adapter: cluster connection, nodes, tasks and distributed training."""
