"""Finding each self-attention's output projection, which comes before the residual addition."""

import re

from torch import nn

from ..distributed.module_names import Targets, match_modules, named_modules
from ..errors import UsageError

# Attention modules end in different places (BERT's and T5's include the residual), but all hold this projection.
_PROJECTION = re.compile(r"(o|out|output|c)_proj(ection)?|w?o|out|dense|out_lin|proj|(out_)?projection|linear_out")
_CROSS = re.compile(r"cross|encoder_att|encdec", re.IGNORECASE)
_TOWER = re.compile(r"vision|visual|audio")  # beside a language model, these would use up the perturbation


def find_sites(model: nn.Module, target_modules: Targets) -> dict[str, nn.Module]:
    """The output projections by name, or the modules that `target_modules` names."""
    if target_modules is not None:
        return match_modules(model, target_modules)
    modules = named_modules(model)
    sites = {name: module for name, module in modules.items() if _is_site(name, modules)}
    if not sites:
        raise UsageError(
            f"Found no self-attention output projection in {type(model).__name__}. "
            "Name the modules whose outputs to perturb in `target_modules`."
        )
    return {name: module for name, module in sites.items() if not _TOWER.search(name)} or sites


def _is_site(name: str, modules: dict[str, nn.Module]) -> bool:
    parts = name.split(".")
    parents = [modules[parent] for up in (1, 2) if (parent := ".".join(parts[:-up])) in modules]
    if _CROSS.search(name) or any(_is_cross(parent) for parent in parents):
        return False
    if isinstance(modules[name], nn.MultiheadAttention):  # which uses its projection's weight without calling it
        return parts[-1] != "multihead_attn"
    if not _PROJECTION.fullmatch(parts[-1].lower()) or not hasattr(modules[name], "weight"):
        return False
    if isinstance(parents[0], nn.MultiheadAttention):
        return False
    return _is_attention(parents[0]) or (parts[-2:-1] == ["output"] and _is_attention(parents[-1]))


def _is_attention(module: nn.Module) -> bool:
    return re.search(r"Attention|Attn|MLA$", type(module).__name__) is not None


def _is_cross(module: nn.Module) -> bool:
    return getattr(module, "is_cross_attention", False) is True or "CrossAtt" in type(module).__name__
