"""Kolmogorov-Arnold Networks and KAN-ODEs in PyTorch.

    fitted = kan_engine.fit(frame, {"task": {"kind": "regression", "targets": ["y"]}})
    fitted.model.predict(frame).columns["y"]

These names load on first use, so that `kan_engine.spec` can be imported without torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kan_engine.fitting import fit, fit_fold
    from kan_engine.models.base import Model
    from kan_engine.models.loading import load_model
    from kan_engine.networks.network import Network
    from kan_engine.optim.progress import Progress
    from kan_engine.plots.figures import plot_curve
    from kan_engine.ranking import compare_equations
    from kan_engine.report.page import build_report
    from kan_engine.spec.base import InputError
    from kan_engine.spec.network import NetworkSpec
    from kan_engine.spec.run import RunSpec
    from kan_engine.tasks.base import Fitted
    from kan_engine.validation.scoring import score_model
    from kan_engine.warmup import warm_up

__all__ = [
    "Fitted",
    "InputError",
    "Model",
    "Network",
    "NetworkSpec",
    "Progress",
    "RunSpec",
    "build_report",
    "compare_equations",
    "fit",
    "fit_fold",
    "load_model",
    "plot_curve",
    "score_model",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    match name:
        case "Fitted":
            from kan_engine.tasks.base import Fitted

            return Fitted
        case "compare_equations":
            from kan_engine.ranking import compare_equations

            return compare_equations
        case "fit":
            from kan_engine.fitting import fit

            return fit
        case "fit_fold":
            from kan_engine.fitting import fit_fold

            return fit_fold
        case "score_model":
            from kan_engine.validation.scoring import score_model

            return score_model
        case "plot_curve":
            from kan_engine.plots.figures import plot_curve

            return plot_curve
        case "build_report":
            from kan_engine.report.page import build_report

            return build_report
        case "Model":
            from kan_engine.models.base import Model

            return Model
        case "load_model":
            from kan_engine.models.loading import load_model

            return load_model
        case "Network":
            from kan_engine.networks.network import Network

            return Network
        case "Progress":
            from kan_engine.optim.progress import Progress

            return Progress
        case "InputError":
            from kan_engine.spec.base import InputError

            return InputError
        case "NetworkSpec":
            from kan_engine.spec.network import NetworkSpec

            return NetworkSpec
        case "RunSpec":
            from kan_engine.spec.run import RunSpec

            return RunSpec
        case "warm_up":
            from kan_engine.warmup import warm_up

            return warm_up
    raise AttributeError(f"module 'kan_engine' has no attribute {name!r}")
