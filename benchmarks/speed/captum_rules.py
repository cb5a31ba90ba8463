"""Computes the error of Captum's integration rules on recorded references, without a model."""

from collections.abc import Sequence

import numpy as np
from captum.attr._utils.approximation_methods import approximation_parameters

from benchmarks.speed.reference import Reference
from benchmarks.speed.stock import IntegrationRule

METHODS = ("gausslegendre", "riemann_middle", "riemann_trapezoid", "riemann_left", "riemann_right")
MAX_STEP_COUNT = 640


def compute_rule_error(reference: Reference, rule: IntegrationRule) -> float:
    """Return the relative error of Captum's nodes and weights for `rule` on `reference`."""
    get_weights, get_alphas = approximation_parameters(rule.method)
    log_probs, gradients = reference.interpolate_path(np.array(get_alphas(rule.n_steps)))
    weights = np.array(get_weights(rule.n_steps))
    return reference.compute_error((weights * np.exp(log_probs)) @ gradients)


def find_cheapest_rule(references: Sequence[Reference], max_p95_error: float) -> IntegrationRule:
    """Return the rule with the fewest steps whose p95 error is at most `max_p95_error`.

    If there is none, return the midpoint rule with `MAX_STEP_COUNT` steps.
    """
    for step_count in range(10, MAX_STEP_COUNT + 1, 5):
        for method in METHODS:
            rule = IntegrationRule(method, step_count)
            errors = [compute_rule_error(reference, rule) for reference in references]
            if np.percentile(errors, 95) <= max_p95_error:
                return rule
    return IntegrationRule("riemann_middle", MAX_STEP_COUNT)
