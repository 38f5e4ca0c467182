"""Accuracy of the service and of its peers, on the same problems and by the same criteria.

A learner has one or more of these methods:

- `fit_regression(frame, target)` returns a function from input rows to predictions.
- `find_formula(frame, target)` returns an expression as text, or None.
- `fit_dynamics(frame, states, **spec)` reads times from the column `t`. It returns a function from
  an initial state and times to an array of shape (times, states), or to None if integration fails.
"""
