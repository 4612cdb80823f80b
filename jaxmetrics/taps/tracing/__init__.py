"""How `collect` gets a state to every tap of a traced program. Only `collect` imports it.

| Read | For |
|---|---|
| `collected`, `collector` | the steps of one call, and what happens at each tap |
| `interpreter`, `control_flow`, `derivatives`, `shard_maps` | carrying values to the taps |
| `search`, `edits`, `placements`, `layers` | finding the taps, and telling them where they are |
| `guards`, `custom_rules`, `taps_alone` | how taps survive JAX's transformations |
| `model_state`, `nnx_objects` | leaving a model's Python state as it would have been |
| `internals`, `jaxprs`, `self_check` | what depends on other libraries' versions |
"""
