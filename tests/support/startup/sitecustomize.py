"""Every Python that a test starts runs this first.

With PyTorch and Transformers imported, a full garbage collection takes half a second, and a run makes about ten. So
what survives one is left out of the next. It is never freed, which a short-lived process can afford.
"""

import gc


def freeze_survivors(phase, details):
    if phase == "stop" and details["generation"] == 2:
        gc.freeze()


gc.callbacks.append(freeze_survivors)
