"""Generation: requests, the scheduler, state memory, the sampler and `jm.Generator`."""
