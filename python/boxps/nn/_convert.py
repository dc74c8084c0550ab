"""Swaps a model's embedding modules for those of `boxps.nn`."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from boxps import _arguments
from boxps._table_spec import MAX_WIDTH
from boxps.config import Config
from boxps.nn._collection import EmbeddingBagCollection, config_for
from boxps.nn._modules import Embedding, EmbeddingBag
from boxps.torch._rows.module import TableModule, table_of, tables_of, tie
from boxps.torch._rows.state import from_first_rank
from boxps.torch._rows.table import common_wrapper
from boxps.wrapper import BoxWrapper

Original = nn.Embedding | nn.EmbeddingBag

# The rows that are imported at once, which bounds the memory of their copies.
_VALUES_AT_ONCE = 1 << 24
# Their rows are in no torch module.
_FUSED = ("fbgemm_gpu.", "torchrec.distributed.", "torchrec.quant.", "torchrec.modules.fused_")
# How far plain containers are searched for modules. A larger one is data, such as a vocabulary.
_ALIAS_DEPTH = 2
_ALIAS_ITEMS = 2000
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def convert(model: nn.Module, *, config: Config | None = None, exclude: Iterable[str] = ()) -> Any:
    """Swaps torch's `Embedding` and `EmbeddingBag`, and TorchRec's collections, in place.

    Row `i` becomes the row of id `i`. Tied modules share a table, and frozen ones stay frozen. A
    module on the `meta` device starts with no rows.

    Args:
        model: Or a single such module.
        config: For all the tables. The default is that of `Embedding`.
        exclude: The paths of modules to leave as they are, with all that is below them.

    Returns:
        The model, or the module that replaces it.

    Raises:
        ValueError: It names each module that cannot be converted, and why. Nothing has changed.
    """
    modules = dict(_arguments.instance("model", model, nn.Module).named_modules(None, "", False))
    if config is not None:
        _arguments.instance("config", config, Config)
    excluded = _arguments.names("exclude", exclude)
    if unknown := [path for path in excluded if path not in modules]:
        raise ValueError(f"exclude has {unknown[0]!r}, but the model has no such module")
    chosen = {
        path: module
        for path, module in modules.items()
        if not any(f"{path}.".startswith(f"{parent}.") for parent in excluded)
    }
    originals = {path: module for path, module in chosen.items() if isinstance(module, Original)}
    if faults := list(_faults(modules, chosen, originals)):
        raise ValueError(
            f"{'; '.join(faults)}. Nothing was converted; to leave a module as it is, name it in "
            "convert(exclude=[...])"
        )
    if not originals and not any(isinstance(module, TableModule) for module in modules.values()):
        raise ValueError(f"{type(model).__name__} has no Embedding or EmbeddingBag to convert")

    swaps = _replacements(chosen, originals, config)
    places = [(path, old) for path, old in chosen.items() if old in swaps and path]
    result = swaps.get(model, model)
    try:
        for path, old in places:
            _put(modules, path, swaps[old])
        _fill(result, {old: new for old, new in swaps.items() if isinstance(old, Original)})
    except BaseException:
        for path, old in places:
            _put(modules, path, old)
        raise
    return result


def wrapper_of(model: nn.Module) -> BoxWrapper:
    """The wrapper that has all the model's tables: for ageing, incremental saves and exports.

    Each table is named by the path of its module, as in `named_modules()`. That of a module which
    is the whole model is `"default"`. Ask after the process group has started, if there is one.
    """
    return common_wrapper(tables_of(model))


def _put(modules: dict[str, nn.Module], path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    setattr(modules[parent], name, module)


def _is_collection(module: nn.Module) -> bool:
    # A model that has one has imported TorchRec.
    torchrec = sys.modules.get("torchrec")
    return torchrec is not None and type(module) is torchrec.EmbeddingBagCollection


def _faults(
    modules: dict[str, nn.Module], chosen: dict[str, nn.Module], originals: dict[str, Original]
) -> Iterator[str]:
    others = {
        id(parameter): path
        for path, module in modules.items()
        if path not in originals
        for parameter in module.parameters(recurse=False)
    }
    aliases = {
        id(held): f"{path}.{attribute}".lstrip(".")
        for path, module in modules.items()
        for attribute, value in vars(module).items()
        if attribute not in ("_modules", "_parameters")
        for held in _held_in(value, _ALIAS_DEPTH)
    }
    for path, module in chosen.items():
        name = f"{path or 'the module'} ({type(module).__name__})"
        if type(module).__module__.startswith(_FUSED):
            yield f"{name} keeps its rows to itself; convert before sharding or fusing"
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            yield f"{name} has its list of parameters already; convert the model before wrapping it"
        elif isinstance(module, Original):
            yield from (f"{name} {fault}" for fault in _faults_of(module, others))
        is_swapped = isinstance(module, Original) or _is_collection(module)
        for part in (module, *module.parameters(recurse=False)) if is_swapped else ():
            if alias := aliases.get(id(part)):
                yield (
                    f"{name} is also held in {alias}, where torch does not look, so the original "
                    "would stay in use, unless that is a ModuleList or a ModuleDict"
                )


def _held_in(value: object, depth: int) -> Iterator[nn.Module | nn.Parameter]:
    value = value.__self__ if inspect.ismethod(value) else value
    if isinstance(value, nn.Module | nn.Parameter):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        for item in islice(items, _ALIAS_ITEMS):
            yield from _held_in(item, depth - 1)


def _faults_of(module: Original, others: dict[int, str]) -> Iterator[str]:
    kind = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    if [name for name, _ in module.named_parameters()] != ["weight"] or list(module.buffers()):
        yield "has other tensors than a plain weight"
        return
    if getattr(module.forward, "__func__", None) is not kind.forward:
        yield "has a forward() of its own"
    if any(getattr(module, hooks) for hooks in _HOOKS):
        yield "has hooks, which can be added again afterwards"
    if module.weight._backward_hooks:  # noqa: SLF001  Torch's only way.
        yield "has a hook on its weight's gradient"
    if module.max_norm is not None:
        yield "has max_norm"
    if module.scale_grad_by_freq:
        yield "has scale_grad_by_freq"
    if module.weight.dtype == torch.float64:
        yield "has float64 weights, and rows are float32"
    if not 1 <= module.embedding_dim <= MAX_WIDTH:
        yield f"is {module.embedding_dim} wide, and a row has 1 to {MAX_WIDTH} values"
    if (user := others.get(id(module.weight))) is not None:
        yield f"shares its weight with {user or 'the model itself'}, which needs the whole matrix"


def _replacements(
    chosen: dict[str, nn.Module], originals: dict[str, Original], config: Config | None
) -> dict[nn.Module, nn.Module]:
    collections: list[Any] = list(dict.fromkeys(filter(_is_collection, chosen.values())))
    configs = {
        collection.embedding_bags[table.name]: config or config_for(table)
        for collection in collections
        for table in collection.embedding_bag_configs()
    }
    swaps: dict[nn.Module, nn.Module] = {}
    by_weight: dict[Tensor, TableModule] = {}
    for old in dict.fromkeys(originals.values()):
        new = swaps[old] = _like(old, configs.get(old, config))
        tie(new, table_of(by_weight.setdefault(old.weight, new)))
    for old_collection in collections:
        collection = EmbeddingBagCollection(
            old_collection.embedding_bag_configs(), old_collection.is_weighted(), config=config
        )
        bags = old_collection.embedding_bags.items()
        collection.embedding_bags.update({name: swaps.get(bag, bag) for name, bag in bags})
        collection.training = old_collection.training
        swaps[old_collection] = collection
    return swaps


def _like(old: Original, config: Config | None) -> TableModule:
    options: dict[str, Any] = {"padding_idx": old.padding_idx, "config": config}
    new: Any
    if isinstance(old, nn.Embedding):
        new = Embedding(old.embedding_dim, **options)
    else:
        options |= {"mode": old.mode, "include_last_offset": old.include_last_offset}
        new = EmbeddingBag(old.embedding_dim, **options)
    # A model's own code may read it.
    new.num_embeddings = old.num_embeddings
    new.to(old.weight.device, old.weight.dtype).train(old.training)
    module: TableModule = new.requires_grad_(old.weight.requires_grad)
    return module


def _fill(model: nn.Module, swaps: dict[Original, Any]) -> None:
    box = wrapper_of(model)
    for table, weight in {table_of(new): old.weight for old, new in swaps.items()}.items():
        size = _VALUES_AT_ONCE // table.width
        for first in range(0, 0 if weight.is_meta else len(weight), size):
            rows = weight.detach()[first : first + size].to("cpu", torch.float32)
            rows = from_first_rank(table.rows.engine.ranks, rows)
            keys = torch.arange(first, first + len(rows), device="cpu")
            box.tables[table.rows.name].import_arrow({"key": keys, "embedx": rows})
