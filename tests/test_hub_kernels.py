"""Importing the package stops other libraries from fetching kernels from the Hub, unless the user asks."""

import os
import runpy
from contextlib import suppress
from unittest import mock

import pytest
from kernels import get_kernel
from transformers.integrations.hub_kernels import _kernels_enabled

import visp_trl


@pytest.mark.parametrize(("asked", "expected"), [(None, False), ("YES", True)])
def test_no_kernels_are_fetched_unless_asked_even_if_transformers_came_first(monkeypatch, asked, expected):
    monkeypatch.delenv("USE_HUB_KERNELS")
    assert _kernels_enabled()
    if asked:
        monkeypatch.setenv("USE_HUB_KERNELS", asked)
    runpy.run_path(visp_trl.__file__)
    assert _kernels_enabled() == expected


@pytest.mark.parametrize("asked", ["NO", "YES"])
def test_bitsandbytes_goes_to_the_hub_for_its_kernel_only_if_asked(monkeypatch, asked):
    monkeypatch.setattr(os, "environ", {"USE_HUB_KERNELS": asked})
    runpy.run_path(visp_trl.__file__)
    with mock.patch("kernels._internals.load._get_hub_resolver") as hub, suppress(Exception):
        hub.return_value.resolve.side_effect = OSError
        get_kernel("kernels-community/quantization-bitsandbytes", version=1, backend="cpu")
    assert hub.return_value.resolve.called == (asked == "YES")
