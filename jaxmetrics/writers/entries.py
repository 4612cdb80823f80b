from jaxmetrics.writers.results import Result as Entry  # noqa: F401
from jaxmetrics.writers.results import elements, is_selected  # noqa: F401
