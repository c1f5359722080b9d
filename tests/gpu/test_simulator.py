"""The simulated GPU finds the faults that it is trusted to find."""

import pytest
import torch


def made_on(stream):
    with torch.cuda.stream(stream):
        return torch.ones(3, device="cuda")


def take_faults(gpu):
    faults, gpu.faults = " ".join(gpu.faults), []
    return faults


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("records", [False, True])
def test_a_tensor_from_another_stream_needs_a_wait_and_a_record(gpu, waits, records):
    side = torch.cuda.Stream()
    tensor = made_on(side)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    if records:
        tensor.record_stream(torch.cuda.current_stream())
    doubled = tensor[1:] * 2
    del tensor
    faults = take_faults(gpu)
    assert ("races" not in faults, "freed" not in faults) == (waits, records)
    assert doubled.tolist() == [2, 2]


def test_pinned_memory_must_last_until_its_copy_is_over(gpu):
    source = torch.zeros(100)
    gpu.register(source.data_ptr(), source.nbytes, 0)
    source.to("cuda:0", non_blocking=True)
    source += 1
    torch.cuda.current_stream().synchronize()
    gpu.unregister(source.data_ptr())
    assert "changed while" in take_faults(gpu)


def test_devices_do_not_mix(gpu):
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor([1, 2], device="cuda:0") + torch.ones(2)
