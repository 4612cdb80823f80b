"""Logging a whole model or optimizer, with no taps in its source.

| Read | For |
|---|---|
| `instrumentation`, `recording` | `instrument`, and what it does at each call of a module |
| `linen`, `haiku` | how those calls are seen in frameworks that can intercept them |
| `nnx`, `equinox`, `copies` | how they are seen in the others: the model's copy reports them |
| `module_taps` | what is left in the jaxpr; `tracing/layers.py` finds the scans over layers there |
| `optimizers`, `accumulation` | `watch` |
"""
