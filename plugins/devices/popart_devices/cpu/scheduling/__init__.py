"""From loop nests to the kernels, tasks and addresses of a run."""
