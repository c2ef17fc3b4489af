"""Generation. To follow one request, read these modules in this order.

- `requests`: a prompt and its options become a frozen `Request`.
- `sequence`: a `Sequence` records how far that request has got.
- `scheduler`: it plans each `Step`, in plain Python, with the books of `page_memory`, and of
  `recurrent_memory` for a model that has per-sequence state.
- `runner`: it turns a step into arrays, and queues the compiled `programs`.
- `sampling`: the sampler, which those programs share with the pure functions in `steps`.
- `engine`: the loop around all that. `generator` is the simple way to use it.
"""
