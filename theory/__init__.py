"""Information measures, Bayesian inference, channels and lossy codes.

Names are imported on first use, so that compression imports only `theory.dirichlet`.
"""

from bitfold.common.lazy_imports import create_lazy_getattr

_MODULES = {
    "bayes": [
        "bayes_factor",
        "bayes_rule",
        "fit_binomial",
        "fit_categorical",
        "fit_gaussian",
        "information_gain",
        "log_bayes_factor",
        "log_marginal_likelihood",
        "model_posterior",
    ],
    "channels": ["Capacity", "channel_capacity", "transmit"],
    "checks": ["normalize"],
    "continuous": ["Gaussian", "differential_entropy"],
    "distribution": ["Distribution"],
    "estimates": [
        "entropy_from_counts",
        "estimate_conditional_entropy",
        "estimate_differential_entropy",
        "estimate_entropy",
        "estimate_kl_divergence",
        "estimate_mutual_information",
    ],
    "families": ["Box", "Family", "NestedFamilies", "PreferredSet"],
    "lossy_likelihood": ["lossy_log_likelihood"],
    "lossy_mdl": ["LossyFit", "lmdl", "mall", "slmdl", "small"],
    "measures": [
        "conditional_cross_entropy",
        "conditional_entropy",
        "conditional_information_content",
        "conditional_kl_divergence",
        "conditional_mutual_information",
        "cross_entropy",
        "entropy",
        "information_content",
        "joint_entropy",
        "kl_divergence",
        "mutual_information",
        "perplexity",
        "pointwise_mutual_information",
    ],
    "priors": ["BetaPrior", "DirichletPrior", "NormalInverseGammaPrior", "NormalPrior"],
    "rates": ["RateDistortion", "lossy_rate", "rate_distortion"],
}
_MODULE_BY_NAME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = list(_MODULE_BY_NAME)
__getattr__ = create_lazy_getattr(__name__, _MODULE_BY_NAME)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_NAME})
