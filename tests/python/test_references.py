"""Controls: the references reject an output that is slightly wrong."""

import pytest
import torch

from support.forms import every_form


@every_form
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 2**-6), (torch.float32, 2**-12)], ids=["bf16", "f32"])
def test_one_wrong_element_is_noticed(form, dtype, error):
    call = form(dtype=dtype)
    for expected, output in zip(call.expected(), call.check(), strict=True):
        if output.numel() == 0:
            continue
        elements = output.view(-1)
        at = elements.float().nan_to_num(0, 0, 0).abs().argmax()
        elements[at] += (
            max(error, 2 * torch.finfo(output.dtype).eps) * elements[at] if output.is_floating_point() else -1
        )
        with pytest.raises(AssertionError):
            expected.check(output)
