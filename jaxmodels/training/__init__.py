"""Training: objectives, the compiled step, and runs that can be resumed.

From the outside in:

- `finetune` is the public call. It makes a `run.Run`, which is the training loop.
- `step.train_step` is one update of a `state.TrainState`.
- `objectives` say what is minimized, and on which rows. Each has a `feed` for its batches.
- `rollouts` is the feed of reinforcement learning, whose batches the model writes.
- `output` is a run's folder, and `identity` tells whether the run that is saved there is this one.
"""
