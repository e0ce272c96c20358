"""Context Tuning: train the cache of a few demonstrations, and leave the model as it is.

`formatting` and `task` turn rows into a context of tokens. `model` makes its cache the weights of a PEFT adapter on a
`frozen` model. `trainer` and `answering` run many short sequences behind that cache, packed into one row.
"""
