"""Two threads that call one patched model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models.tiny import padded_batch, tiny_model

from sparsetrain.models import patch
from sparsetrain.nn import SparseFFN


@pytest.mark.parametrize("family", ["llama", "opt"])
@pytest.mark.parametrize("lengths", [(9, 1), (4, 2, 3)])
def test_each_thread_keeps_its_own_padding(monkeypatch, family, lengths):
    model = tiny_model(family).eval()
    batches = [padded_batch((2, 9)), padded_batch(lengths)]
    expected = [model(**batch).logits for batch in batches]
    patch(model)

    # Both threads have recorded their masks before either one's FFN asks for it.
    barrier = threading.Barrier(2, timeout=60)

    def wait(*_):
        barrier.wait()

    for module in model.modules():
        if isinstance(module, SparseFFN):
            module.register_forward_pre_hook(wait)
    seen = threading.local()
    forward = SparseFFN.forward

    def recording_forward(self, x, mask):
        seen.masks.append(mask)
        return forward(self, x, mask)

    def run(batch):
        seen.masks = []
        with torch.no_grad():
            return model(**batch).logits, seen.masks

    monkeypatch.setattr(SparseFFN, "forward", recording_forward)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, batches))
    for batch, (logits, masks), stock_logits in zip(batches, results, expected, strict=True):
        torch.testing.assert_close(logits, stock_logits)
        unpadded = batch["attention_mask"].flatten().bool().tolist()
        assert [mask.flatten().tolist() for mask in masks] == [unpadded] * 2
