"""Where DDP, ZeRO and FSDP2 keep a rank's shard of the trainable weights and their gradients."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from . import ranks
from .limits import check_layout
from .module_names import plain_name
from .parameters import synchronize


class Layout:
    """Every rank holds all the weights: one process, DDP, and DeepSpeed without ZeRO.

    All methods take the name of a trainable parameter. What they return are views, so writes take effect.
    """

    kind = "replicated"

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parameters = {plain_name(n): p for n, p in model.named_parameters() if self._trains(p)}

    def _trains(self, parameter: nn.Parameter) -> bool:
        return parameter.requires_grad

    def shape(self, name: str) -> torch.Size:
        """The shape of the full parameter."""
        return self.parameters[name].shape

    def replicas(self, name: str) -> int:
        """How many ranks hold the same shard."""
        return ranks.world_size()

    def shard(self, name: str, full: Tensor) -> Tensor:
        """This rank's part of a contiguous tensor that has the full parameter's shape."""
        return full

    def unshard(self, name: str, shard: Tensor, device: torch.device) -> Tensor:
        """A new fp32 tensor that is made up of every rank's `shard`."""
        full = torch.zeros(self.shape(name), device=device)
        self.shard(name, full).copy_(shard)
        replicas = self.replicas(name)
        return full if replicas == ranks.world_size() else ranks.all_reduce(full).div_(replicas)

    def weight(self, name: str) -> Tensor:
        """This rank's shard of the weight that the optimizer updates: the master copy, if there is one."""
        return self.parameters[name].detach()

    def exchange(self, name: str, shard: Tensor) -> None:
        """Give `weight` the values of `shard`, and `shard` those of `weight`."""
        weight, parameter = self.weight(name), self.parameters[name]
        is_alike = (weight.dtype, weight.device, weight.stride()) == (shard.dtype, shard.device, shard.stride())
        if is_alike and self.kind == Layout.kind and type(parameter) is nn.Parameter:  # no engine holds its memory
            parameter.data, shard.data = shard.data, weight
        else:
            present = weight.clone()
            weight.copy_(shard)
            shard.copy_(present)

    def has_gradient(self, name: str) -> bool:
        """Whether the optimizer would update this weight. `gradient` makes it so."""
        return self.parameters[name].grad is not None

    def gradient(self, name: str) -> Tensor:
        """This rank's shard of the step's averaged gradient, shaped like `weight`, with any loss scale on it."""
        parameter = self.parameters[name]
        if parameter.grad is None:  # not used by this step's batches
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad

    def editing_gradients(self) -> AbstractContextManager[object]:
        """The context for any use of `gradient`."""
        return nullcontext()

    def publish(self) -> None:
        """Make the next forward pass see what was written to `weight`."""

    def leaves(self, names: Iterable[str]) -> AbstractContextManager[list[tuple[str, Tensor]]]:
        """The tensors that stand for these parameters in the graph of a forward pass made in this context."""
        return nullcontext([(name, self.parameters[name]) for name in names])


class _FSDP2(Layout):
    """Parameters are DTensors, but for any added after sharding, as LoRA's may be."""

    kind = "fsdp2"

    def __init__(self, model: nn.Module) -> None:
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self.publish()
        super().__init__(model)

    def _splits(self, name: str) -> list[tuple[int, int, int]]:
        """(tensor dimension, number of parts, this rank's part) for each mesh dimension that shards."""
        parameter = self.parameters[name]
        if not isinstance(parameter, DTensor):
            return []
        mesh = parameter.device_mesh
        placements: Iterable[tuple[int, Any]] = enumerate(parameter.placements)
        return [(p.dim, mesh.size(i), mesh.get_local_rank(i)) for i, p in placements if p.is_shard()]

    def replicas(self, name: str) -> int:
        return ranks.world_size() // math.prod(parts for _, parts, _ in self._splits(name))

    def shard(self, name: str, full: Tensor) -> Tensor:
        if isinstance(full, DTensor):
            full = full.full_tensor()
        for dim, parts, part in self._splits(name):
            length = math.ceil(full.size(dim) / parts)
            start = min(part * length, full.size(dim))
            full = full.narrow(dim, start, min(length, full.size(dim) - start))
        return full

    def weight(self, name: str) -> Tensor:
        return _local(self.parameters[name])

    def gradient(self, name: str) -> Tensor:
        return _local(super().gradient(name))

    def publish(self) -> None:
        for unit in self._units:  # a unit that stays gathered would go on using its old copy
            unit.reshard()

    @contextmanager
    def leaves(self, names: Iterable[str]) -> Iterator[list[tuple[str, Tensor]]]:
        # FSDP swaps gathered parameters into a module just before it runs.
        wanted = {id(self.parameters[name]): name for name in names}
        found: list[tuple[str, Tensor]] = [(name, self.parameters[name]) for name in wanted.values()]
        seen = set(wanted)

        def note(slots: dict[str, str]) -> Callable[..., None]:
            def hook(module: nn.Module, args: Any) -> None:
                for slot, name in slots.items():
                    if id(leaf := getattr(module, slot)) not in seen:
                        seen.add(id(leaf))
                        found.append((name, leaf))

            return hook

        def thaw(*_: Any) -> None:  # a reference pass with another adapter leaves the gathered parameters frozen
            for _name, leaf in found:
                leaf.requires_grad_()

        self.publish()
        with ExitStack() as hooks:
            hooks.enter_context(self.model.register_forward_hook(thaw))
            for module in self.model.modules():
                own = module.named_parameters(recurse=False)
                if slots := {slot: wanted[id(p)] for slot, p in own if id(p) in wanted}:
                    hooks.enter_context(module.register_forward_pre_hook(note(slots)))
            yield found


class _Zero(Layout):
    """What the ZeRO stages share: flat fp32 master partitions, and gradient norms cached under offload."""

    def __init__(self, model: nn.Module, engine: Any) -> None:
        self.kind = f"zero{int(engine.zero_optimization_stage())}"
        self._optimizer = engine.optimizer
        self._offloaded = engine.zero_cpu_offload()
        super().__init__(model)

    def replicas(self, name: str) -> int:
        return 1

    def has_gradient(self, name: str) -> bool:
        return True  # an unused weight has zeros in the flat partition

    def _span(self, name: str) -> tuple[int, int]:
        """The start and length of this rank's shard in the flattened parameter."""
        raise NotImplementedError

    def shard(self, name: str, full: Tensor) -> Tensor:
        return full.reshape(-1).narrow(0, *self._span(name))

    @contextmanager
    def editing_gradients(self) -> Iterator[None]:
        synchronize()  # reductions and offload copies run on streams of their own
        yield
        if self._offloaded:  # clipping would otherwise use the norms taken during backward
            for name, parameter in self.parameters.items():
                if self._span(name)[1]:
                    norm = torch.linalg.vector_norm(self.gradient(name), dtype=torch.float32)
                    self._optimizer.norm_for_param_grads[self._optimizer.get_param_id(parameter)] = norm


class _Zero12(_Zero):
    """A rank owns a stretch of each flattened parameter group, so it may own nothing of a parameter."""

    def _trains(self, parameter: nn.Parameter) -> bool:
        return parameter.requires_grad and hasattr(parameter, "_hp_mapping")

    def _span(self, name: str) -> tuple[int, int]:
        parameter: Any = self.parameters[name]
        if parameter._hp_mapping is None:
            return 0, 0
        address = parameter._hp_mapping.lp_fragment_address
        return int(address.start), int(address.numel)

    def weight(self, name: str) -> Tensor:
        parameter: Any = self.parameters[name]
        if parameter._hp_mapping is None:
            return self._optimizer.single_partition_of_fp32_groups[0].detach()[:0]
        return parameter._hp_mapping.hp_fragment.detach()

    def gradient(self, name: str) -> Tensor:
        parameter: Any = self.parameters[name]
        if parameter._hp_mapping is None:
            return self.weight(name)
        return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)

    def publish(self) -> None:
        self._optimizer.update_lp_params()


class _Zero3(_Zero):
    """A rank owns an equal, padded slice of every parameter.

    DeepSpeed's public `safe_get_local_*` functions return copies on the accelerator, which would undo offloading.
    """

    def _trains(self, parameter: nn.Parameter) -> bool:
        return parameter.requires_grad and self._optimizer.get_param_id(parameter) in self._optimizer.grad_position

    def shape(self, name: str) -> torch.Size:
        parameter: Any = self.parameters[name]
        return torch.Size(parameter.ds_shape)

    def _span(self, name: str) -> tuple[int, int]:
        parameter: Any = self.parameters[name]
        length = parameter.partition_numel()
        start = min(ranks.rank() * length, parameter.ds_numel)
        return start, min(length, parameter.ds_numel - start)

    def weight(self, name: str) -> Tensor:
        padded, _ = self._optimizer._get_fp32_opt_state_partition(self.parameters[name], release_swap_buffers=False)
        return padded.detach()[: self._span(name)[1]]

    def gradient(self, name: str) -> Tensor:
        padded, _ = self._optimizer._get_fp32_grad_state_partition(self.parameters[name], release_swap_buffers=False)
        return padded.view(-1)[: self._span(name)[1]]

    def publish(self) -> None:
        self._optimizer._partition_all_parameters()
        for group in range(len(self._optimizer.fp16_groups)):
            self._optimizer._reassign_or_swap_out_partitioned_parameters(group)
        self._optimizer.invalidate_secondary_tensor()
        synchronize()  # the stream that gathers does not wait for the one that wrote


def find_layout(model: nn.Module, engine: Any | None) -> Layout:
    """The layout of a prepared model. `engine` is DeepSpeed's, if it runs."""
    if engine is None:
        check_layout(fsdp1=any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()))
        return _FSDP2(model) if any(isinstance(module, FSDPModule) for module in model.modules()) else Layout(model)
    optimizer = engine.optimizer
    check_layout(
        nvme=getattr(optimizer, "swap_optimizer", False) or getattr(optimizer, "params_in_nvme_and_cpu", False),
        experts_or_muon=engine.has_moe_layers or any(getattr(p, "use_muon", False) for p in model.parameters()),
    )
    if optimizer is engine.basic_optimizer:
        return Layout(model)
    kind = type(optimizer).__name__
    if kind not in (layouts := {"DeepSpeedZeroOptimizer": _Zero12, "DeepSpeedZeroOptimizer_Stage3": _Zero3}):
        check_layout(unknown_optimizer=kind)
    return layouts[kind](model, engine)


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
