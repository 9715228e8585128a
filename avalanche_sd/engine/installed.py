"""The one owner of all that a projector leaves on a user's model, optimizers and strategy."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from copy import deepcopy
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class Scope(Enum):
    """Entries that come off together. Each open task is a scope too, named by its label."""

    #: All that lasts while optimizers are attached, other than the next two.
    ATTACHMENT = auto()
    FROZEN_BUFFERS = auto()
    ADAPTER_LOADING = auto()
    #: The hooks that notice weights being loaded, from a loaded state until the task's end.
    LOADING = auto()
    #: What makes the model treat the open tasks' parameters as its own.
    ADDED_PARAMETERS = auto()
    EXTENSION_HOOKS = auto()
    STEP = auto()
    STRATEGY = auto()


class _Entry(NamedTuple):
    """Its functions are partials, so those of a copy act on the copied objects."""

    undo: Callable[[], None]
    redo: Callable[[], None] | None = None
    #: Whether what it changed is copied with a model. An optimizer's hooks, for one, are not.
    is_copied: bool = True
    #: Whether a compiled graph would fail to notice it.
    recompiles: bool = False
    #: Whether it only keeps what a task has learned, and so is skipped if the task is discarded.
    is_merge: bool = False


class Installed:
    """Records each change with its undoing, by scope.

    A copy or a pickle owns the entries of the copied model. It at once undoes all but those of the
    open tasks and of a strategy.
    """

    def __init__(self) -> None:
        self._scopes: dict[Hashable, list[_Entry]] = defaultdict(list)
        #: The entries of open tasks while they are off the model.
        self._suspended: dict[Hashable, list[_Entry]] = {}
        #: For each extension, its ``Context.hooks``, which it fills by itself.
        self.extension_hooks: dict[str, dict[Any, list[RemovableHandle]]] = defaultdict(dict)

    def hooks(self, scope: Hashable, handles: Iterable[RemovableHandle], **kind: bool) -> None:
        """Take over these hooks. ``kind`` sets ``is_copied`` and ``recompiles``."""
        entries = [entry for handle in handles for entry in _entries_of(handle, kind)]
        self._scopes[scope] += entries
        _recompile_for(entries)

    def item(self, scope: Hashable, table: dict[Any, Any], key: Hashable, value: Any) -> None:
        """Put a new item into one of a module's dicts, such as that of its parameters."""
        table[key] = value
        self._scopes[scope].append(_entry_for(table, key, {}))

    def attribute(self, scope: Hashable, owner: Any, name: str, value: Any, **kind: bool) -> None:
        """Give one object an attribute, which hides any that it or its class has."""
        undo = partial(_restore_attribute, owner, name, vars(owner).get(name))
        vars(owner)[name] = value
        self.undoing(scope, undo, **kind)

    def wrap(
        self, scope: Hashable, owner: Any, name: str, wrapper: Callable[..., Any], **kind: bool
    ) -> None:
        """Replace one object's method by ``wrapper``, whose first argument is that method."""
        wrapped = _Wrapped(owner, name, wrapper)
        self.undoing(scope, wrapped.remove, **kind)

    def undoing(self, scope: Hashable, undo: Callable[[], None], **kind: bool) -> None:
        """Record a change that the caller has made."""
        self._scopes[scope].append(_Entry(undo, None, **kind))

    def has(self, scope: Hashable) -> bool:
        return bool(self._scopes.get(scope))

    def merges(self, scope: Hashable) -> bool:
        return any(entry.is_merge for entry in self._scopes.get(scope, ()))

    def close(self, *scopes: Hashable) -> None:
        """Undo these scopes for good. What an open task has learned in them is discarded."""
        for scope in scopes:
            if scope is Scope.EXTENSION_HOOKS:
                self._scopes[scope] += self._extension_entries()
                for table in self.extension_hooks.values():
                    table.clear()
            self._suspended.pop(scope, None)
            if entries := self._scopes.pop(scope, None):
                _undo([entry for entry in entries if not entry.is_merge])

    def remove_tasks(self) -> bool:
        """Take the open tasks off until ``resume``. Return whether that has merged any weights."""
        self.close(Scope.ADDED_PARAMETERS, Scope.EXTENSION_HOOKS)
        labels = [scope for scope in self._scopes if not isinstance(scope, Scope)]
        merges = any(map(self.merges, labels))
        for label in labels:
            _undo(entries := self._scopes.pop(label))
            self._suspended[label] = [each for each in entries if each.is_copied]
        return merges

    def resume(self) -> bool:
        """Put back the entries of the open tasks. Return whether any were off."""
        suspended, self._suspended = self._suspended, {}
        for label, entries in suspended.items():
            for entry in entries:
                if entry.redo is not None:
                    entry.redo()
            self._scopes[label][:0] = entries
            _recompile_for(entries)
        return bool(suspended)

    def plain_copy(self, model: nn.Module) -> nn.Module:
        """Return a copy of the model with all entries undone."""
        scopes = {**self._copied_scopes(), Scope.STRATEGY: []}
        model, scopes = deepcopy((model, scopes))
        for entries in scopes.values():
            _undo(entries, recompiles=False)
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scopes": defaultdict(list, self._copied_scopes())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for table in self.extension_hooks.values():
            table.clear()
        for scope in set(Scope) - {Scope.STRATEGY, Scope.ADDED_PARAMETERS}:
            _undo(self._scopes.pop(scope, []), recompiles=False)

    def _copied_scopes(self) -> dict[Hashable, list[_Entry]]:
        scopes = {**self._scopes, Scope.EXTENSION_HOOKS: self._extension_entries()}
        return {scope: [each for each in own if each.is_copied] for scope, own in scopes.items()}

    def _extension_entries(self) -> list[_Entry]:
        lists = (handles for table in self.extension_hooks.values() for handles in table.values())
        kind = {"recompiles": True}
        return [entry for handles in lists for each in handles for entry in _entries_of(each, kind)]


class _Wrapped:
    """A replaced method. If another has replaced it in turn, it stays and passes calls on."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._own = owner, name, vars(owner).get(name)
        self._original = getattr(owner, name)
        self._function = partial(wrapper, self._original)
        vars(owner)[name] = self.call

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def remove(self) -> None:
        self._function = self._original
        if vars(self._owner).get(self._name) == self.call:
            _restore_attribute(self._owner, self._name, self._own)


def recompile() -> None:
    """Drop the compiled graphs, each of which runs the hooks that it was compiled with."""
    torch.compiler.reset()


def _entries_of(handle: RemovableHandle, kind: dict[str, bool]) -> Iterator[_Entry]:
    for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref):
        if (table := reference()) is not None and handle.id in table:
            yield _entry_for(table, handle.id, kind)


def _entry_for(table: dict[Any, Any], key: Hashable, kind: dict[str, bool]) -> _Entry:
    was_prepended = len(table) > 1 and next(iter(table)) == key
    redo = partial(_put, table, key, table[key], was_prepended)
    return _Entry(partial(_pop, table, key), redo, **kind)


def _put(table: dict[Any, Any], key: Hashable, value: Any, first: bool) -> None:
    table[key] = value
    if first and isinstance(table, OrderedDict):
        table.move_to_end(key, last=False)


def _pop(table: dict[Any, Any], key: Hashable) -> None:
    table.pop(key, None)


def _restore_attribute(owner: Any, name: str, before: Any) -> None:
    vars(owner).pop(name, None)
    if before is not None:
        vars(owner)[name] = before


def _undo(entries: list[_Entry], recompiles: bool = True) -> None:
    for entry in reversed(entries):
        entry.undo()
    if recompiles:
        _recompile_for(entries)


def _recompile_for(entries: list[_Entry]) -> None:
    if any(entry.recompiles for entry in entries):
        recompile()
