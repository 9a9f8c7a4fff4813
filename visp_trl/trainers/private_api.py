"""The private parts of Transformers' `Trainer` that we need, for want of public ones."""

import inspect
from typing import Any

import transformers

from visp_trl.errors import UserError

_METHODS = {
    "_save_checkpoint": ["model", "trial"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_best_model": [],
    "_determine_best_metric": ["metrics", "trial"],
}


def check_private_methods() -> None:
    """An override of a method that is gone would never be called, and nothing would say so."""
    for name, parameters in _METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != parameters:
            raise _unsupported(f"Trainer.{name}")


def use_one_gpu(args: Any) -> Any:
    """With several GPUs and no launcher, `Trainer` would use DataParallel, which cuts packed batches apart."""
    if args.n_gpu > 1:
        args._n_gpu = 1
    if args.n_gpu > 1:
        raise _unsupported("TrainingArguments._n_gpu")
    return args


def _unsupported(name: str) -> UserError:
    return UserError(
        f"visp-trl relies on {name}, which transformers {transformers.__version__} has changed or removed. "
        'Upgrade visp-trl, or run: pip install "transformers==5.27.*"'
    )
