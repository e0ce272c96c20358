"""A reader for each kind of result. It gets a run's folder and any history, and yields what it finds there."""

from . import audit, context_tuning, guard, prompt_search, trends, watch

READERS = (guard.read, watch.read, context_tuning.read, prompt_search.read, audit.read, trends.read)
