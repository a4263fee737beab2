"""From a whole policy to a twin of it whose weights are split over the ranks by FSDP2."""

import copy
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwise.backends.base import Policy

Values = Callable[[str, Tensor], Tensor]  # from a weight's name and its value in the whole policy, a new tensor


def device_mesh(device: torch.device, shard_size: int | None) -> DeviceMesh:
    """torchrun numbers one machine's ranks in a row, and so each row here holds one set of shards."""
    ranks = dist.get_world_size()
    if shard_size is None or shard_size == ranks:
        return init_device_mesh(device.type, (ranks,))
    return init_device_mesh(device.type, (ranks // shard_size, shard_size), mesh_dim_names=("replicate", "shard"))


def split(
    whole: Policy,
    mesh: DeviceMesh,
    trained: Collection[str] = (),
    shared: Collection[str] = (),
    values: Values = lambda name, weight: weight.clone(),
) -> Policy:
    """All ranks call this together. Only one layer's `values` exist unsplit at a time.

    The twin uses the `shared` weights of `whole` where they lie. A vision model's tower and embeddings run apart
    from its layers, and are not split.
    """
    weights = whole.model.named_parameters()
    aliases = {id(weight): nn.Parameter(weight.data, requires_grad=name in trained) for name, weight in weights}
    model, adapter = copy.deepcopy((whole.model, whole.adapter), aliases)
    pending = {weight: name for name, weight in model.named_parameters() if name not in shared}
    unsplit = {weight for weight in model.parameters() if weight not in pending}

    def fill(module: nn.Module) -> None:
        for weight in module.parameters():
            if name := pending.pop(weight, None):
                weight.data = values(name, weight.data)

    del aliases  # or they would keep every layer's values
    layers: list[Any] = [m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]
    # Autocast's own copies of the gathered weights would stay whole until the backward pass.
    precision = MixedPrecisionPolicy(whole.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in layers:
        fill(layer)
        fully_shard(layer, mesh=mesh, mp_policy=precision, ignored_params=unsplit)
    if whole.has_tower:
        unsplit.update(pending)
    fill(model)
    fully_shard(model, mesh=mesh, ignored_params=unsplit)
    for module in (*layers, model):
        module.set_gradient_divide_factor(1)
        module.set_force_sum_reduction_for_comms(True)
    return dataclasses.replace(whole, model=model, adapter=adapter)


def reshard(policy: Policy) -> None:
    """A forward pass without a backward one leaves the embeddings and the head gathered."""
    if isinstance(policy.model, FSDPModule):
        policy.model.reshard()


def gathered(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """It is cast first, so that bfloat16 is half the traffic."""
    weight = weight.detach().to(dtype)
    return weight.full_tensor() if isinstance(weight, DTensor) else weight
