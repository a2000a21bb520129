"""The loader that users hold: a stand-in for a stock fastai loader, whose passes follow a plan."""

import inspect
import operator
import random
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import fastai.learner
from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.torch_core import to_detach
from fasttransform import Pipeline
from torch.utils.data import BatchSampler

from fastbatch import compat, fastai_patches
from fastbatch.data.bad_items import BadItem, BadItemLog
from fastbatch.data.epoch_iterator import EpochIterator, one_batch
from fastbatch.data.epoch_seed import EpochSeed, loader_seed
from fastbatch.data.images import presize
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import LOADER_OPTIONS, Options, checked, following, with_given
from fastbatch.data.showing import MappingView, ModelHead
from fastbatch.data.sources import Source, source_for, stock
from fastbatch.utils import checks, rng

#: The arguments of `new` that can be set on a copy of the stock loader, without calling its constructor.
_COPIED = {"get_idxs", "device", "shuffled", *stock.PIPELINES}


class Consumer(NamedTuple):
    """The learner that runs a pass over one of our loaders."""

    learn: Learner
    has_stock_loop: bool  # fastai's `all_batches` takes the batches, and only hands them to `one_batch`


@dataclass(frozen=True)
class _BatchSamplerView:
    """A read-only view of a torch `BatchSampler`. Batches follow the plan, so changing it would do nothing."""

    sampler: Any
    batch_size: int | None
    drop_last: bool


@dataclass(frozen=True)
class _RandomView:
    """A view of a fastai loader's `rng`, whose `seed` and `setstate` start the plan again."""

    dl: "PlannedLoader"

    def seed(self, *args: Any) -> None:
        self.dl.rng = random.Random(*args)

    def setstate(self, state: Any) -> None:
        (generator := random.Random()).setstate(state)
        self.dl.rng = generator

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dl.dl_state.source.dl.rng, name)


class PlannedLoader:
    """A loader whose passes follow its `dl_state`. It forwards all else (`vocab`, `decode`) to the stock loader."""

    dl_state: LoaderState
    followers: "list[PlannedLoader]"  # the loaders after a training loader; their derived sizes follow its `bs`
    current: EpochIterator | None  # the pass under way, or the one planned for the next `iter`
    model_head: ModelHead
    _foreign: Any  # the loader that this one has replaced, unless that is fastai's; a script may want its `sampler`

    #: A context around each pass of a learner. loop/guards.py sets it.
    around_pass: ClassVar[Callable[[Consumer, "PlannedLoader"], AbstractContextManager[Any]]]

    def __init__(self, dl_state: LoaderState, replaced: Any = None) -> None:
        fastai_patches.patch_lr_find_on_ranks()
        if "transformers" in sys.modules:  # with `cbs=[TransformersCallback]`, fastai asks for a loss before it exists
            fastai_patches.allow_no_loss_func()
        vars(self).update(dl_state=dl_state, followers=[], current=None, _planned=False, model_head=ModelHead())
        foreign = None if isinstance(replaced, DataLoader) else replaced
        vars(self)["_foreign"] = replaced._foreign if isinstance(replaced, PlannedLoader) else foreign

    # Standing in for the stock loader

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # fastai asks `isinstance(dl, TabDataLoader)` and the like, and gives wrong answers without a yes.
        return type(self.dl_state.source.dl)

    def __getattr__(self, name: str) -> Any:
        if name in ("dl_state", "_foreign") or name.startswith("__"):
            raise AttributeError(name)
        if name in MappingView.NAMES and self.model_head.known and MappingView.replaces(self.dl_state.source.dl, name):
            return getattr(MappingView(self), name)
        if name in ("decode", "decode_batch", "show_results"):
            self._note_types()
        if name == "rng":
            return _RandomView(self)
        if self._is_foreign(name):
            value = self.bs if name == "batch_size" else getattr(self._foreign, name)
            return _BatchSamplerView(value.sampler, self.bs, self.drop_last) if type(value) is BatchSampler else value
        return getattr(self.dl_state.options if name in LOADER_OPTIONS else self.dl_state.source.dl, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
            return
        if self.dl_state.options.persistent_workers and name not in LOADER_OPTIONS:  # they would keep the old value
            self.dl_state.pool.close()
        if name in LOADER_OPTIONS:
            value = False if name == "presize" and value is None else value  # which is how it reads when it is off
            if value is None:
                raise TypeError(f"{name}=None cannot be assigned to a loader. Give it a value.")
            self.configure(_with_assigned(self.dl_state.options, {name: value}))
        elif name == "seed":
            self._restart(checks.whole_number("seed", value, least=0))
            if inspect.getattr_static(self.dl_state.source.dl, "seed", self) is not self:  # a subclass's own
                self.dl_state.source.dl.seed = value
        elif name == "rng":
            self.dl_state.source.dl.rng = value
            if type(self.dl_state.epoch_seed) is EpochSeed:  # a stock loader's follows `rng` by itself
                self._restart(copy(value).getrandbits(32))
        elif name == "collate_fn" and self._foreign is not None and self.dl_state.source.in_workers:
            vars(self.dl_state.source.dl).update(collate_fn=value, create_batch=stock.as_hook(value))
        else:
            setattr(self._foreign if self._is_foreign(name) else self.dl_state.source.dl, name, value)

    @property
    def foreign_loader(self) -> Any:
        """The loader that this one has replaced, unless that is fastai's."""
        return self._foreign

    def _is_foreign(self, name: str) -> bool:
        """Whether only the replaced loader has this attribute, and not the fastai loader that was made of it."""
        dl = self.dl_state.source.dl
        if self._foreign is None or name in LOADER_OPTIONS or name in vars(dl) or hasattr(type(dl), name):
            return False
        return hasattr(self._foreign, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self.dl_state.source.dl), *LOADER_OPTIONS})

    def __repr__(self) -> str:
        return f"<fastbatch loader of {self.__class__.__name__}: {len(self)} batches, bs={self.bs}>"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self.dl_state.source.dl.n == 0:  # as in an export, which must open where fastbatch is not installed
            return operator.getitem, ((self.dl_state.source.dl,), 0)
        return _restore, (self.dl_state, self.followers)

    def __copy__(self) -> "PlannedLoader":
        return self.new()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlannedLoader":
        return _restore(*deepcopy((self.dl_state, self.followers), memo))

    # Settings

    @property
    def bs(self) -> int | None:
        """The batch size, or None if the loader makes its own batches."""
        return self.dl_state.bs

    @property
    def num_workers(self) -> int:
        """The number of workers, with "auto" worked out."""
        return self.dl_state.worker_count()

    @property
    def seed(self) -> int:
        """The seed of the plan. Assigning to it starts the plan again, and those of the loaders that follow."""
        seed: int = inspect.getattr_static(self.dl_state.source.dl, "seed", self.dl_state.epoch_seed.seed)
        return seed

    def _restart(self, seed: int) -> None:
        if self.dl_state.generator is not None:
            self.dl_state.generator.new_seed()  # which is older than this one
        for index, dl in enumerate([self, *self.followers]):
            dl.dl_state.epoch_seed.restart(loader_seed(seed, index))

    def follow_generator(self) -> None:
        """Start the plan again if the script has seeded the `generator` of the torch loader behind this one."""
        if self.dl_state.generator is not None and (seed := self.dl_state.generator.new_seed()) is not None:
            self._restart(seed)

    @property
    def pin_memory(self) -> bool:
        """Whether batches go through page-locked memory."""
        return self.dl_state.pinned

    @property
    def n_inp(self) -> int:
        """How many parts of a batch are inputs."""
        if hasattr(self.dataset, "n_inp"):
            return int(self.dataset.n_inp)
        self._note_types()
        return int(TfmdDL.n_inp.fget(self.dl_state.source.dl))

    def _note_types(self) -> None:
        """Tell the stock loader the types in its batches. Left to find out, it would load an item in this process."""
        if not compat.knows_types(self.dl_state.source.dl) and len(self):
            one_batch(self.dl_state)

    @property
    def bad_items(self) -> list[BadItem]:
        """The items that have failed to load and been skipped, within `max_bad_items`."""
        return list(self.dl_state.bad_item_log.items.values())

    def configure(self, options: Options) -> None:
        """Switch to `options`. If they are refused, the loader stays as it was."""
        # An export has no items to train on, and is there for `test_dl`. A fit on it is refused in `__iter__`.
        checked_options = replace(options, training=False) if _is_exported(self.dl_state.source) else options
        replace(self.dl_state, options=checked_options).check()
        if self.dl_state.options.cache and not options.cache:
            self.dl_state.shared.cache.drop(self.dl_state.source)
        if options.presize or self.dl_state.options.presize:
            presize.install(self.dl_state.source.dl, options.presize)
        self.dl_state.options = options
        self.dl_state.source.configure(options)
        for follower in self.followers:
            follower.configure(following(follower.dl_state.options, options.bs))

    def new(self, dataset: Any = None, cls: type | None = None, **kwargs: Any) -> "PlannedLoader":
        """Return a loader like this one, with some settings changed or for another dataset."""
        dl_state = self.dl_state
        if "batch_size" in kwargs:
            kwargs["bs"] = kwargs.pop("batch_size")
        given = {name: kwargs.pop(name) for name in LOADER_OPTIONS & kwargs.keys()}
        seed = checked({"seed": kwargs.pop("seed", None)}).get("seed")
        test_set = dataset is not None and dl_state.bad_item_log.is_held_out  # which is all that `test_dl` asks for
        if test_set:  # one row for each item, in order, whatever the validation loader does
            given = {"shuffle": False, "drop_last": False, **checked(given)}
        options = _with_assigned(dl_state.options, given)
        same_data = dataset is None or dataset is self.dataset
        unshuffles = dl_state.options.shuffle and not options.shuffle
        for_predictions = "get_idxs" in kwargs or unshuffles or not same_data
        if not dl_state.source.safe_to_read_here() and not (same_data and cls is None and kwargs.keys() <= _COPIED):
            self._note_types()
        source = dl_state.source.unshuffled() if unshuffles else dl_state.source
        with rng.fork_rng():
            source = _new_source(source, None if same_data else dataset, cls, options, kwargs)
        if options.bs is None:  # the old source made its own batches, and the new one may not
            options = replace(options, bs=source.options().bs)
        if for_predictions:
            options = replace(options, training=False)
        if source.dl.n == 1 and not same_data:  # as in `predict`, where skipping the item would leave nothing
            options = replace(options, max_bad_items=0)
        epoch_seed = copy(dl_state.epoch_seed)
        if "get_idxs" in kwargs and options.bs is None:  # a batch sampler must cut the batches that `get_idxs` drew
            if not dl_state.options.training:
                dl_state.epoch_seed.advance()
        elif for_predictions or given.get("shuffle") is False:  # each `get_preds` draws afresh
            epoch_seed = dl_state.epoch_seed.branch("predictions")
        new_state = LoaderState(source, options, epoch_seed if seed is None else EpochSeed(seed))
        if same_data:
            new_state.bad_item_log = dl_state.bad_item_log
            new_state.shared, new_state.probed = dl_state.shared, dl_state.probed
            # `get_preds` makes a loader for every call, and should not spawn workers for each.
            if not options.training and not dl_state.options.persistent_workers:
                new_state.pool = dl_state.pool
        if test_set:
            new_state.bad_item_log = BadItemLog.for_test_set()
        if dl_state.options.presize and not options.presize:
            presize.install(source.dl, None)
        result = PlannedLoader(new_state)
        result.model_head = self.model_head
        result.configure(options)
        if source.dl.n == 0 and not same_data:  # as `export` makes it
            presize.prepare_export(source.dl)
        order = compat.pinned_order(source.dl) if self._foreign is not None and not options.shuffle else None
        if order and all(type(key) is int for key in order) and order != sorted(order):
            dl_state.warn_once(
                "get_preds(dl=...) sorts its rows by dataset index, while the torch loader that was given to rebatch "
                "leaves them in its sampler's order. Pass reorder=False for that order, or ds_idx in place of dl."
            )
        return result

    # Passes

    def __len__(self) -> int:
        # `lr_find` asks for the length first, and this process may have become a rank since `__init__`.
        fastai_patches.patch_lr_find_on_ranks()
        return 0 if _is_exported(self.dl_state.source) else len(self.dl_state)  # an empty `SortedDL` cannot shuffle

    def plan_pass(self, first_step: int = 0) -> EpochIterator:
        """Plan the pass that the next `iter` will run."""
        self.follow_generator()
        self.current, self._planned = EpochIterator(self.dl_state, first_step), True
        return self.current

    def __iter__(self) -> Iterator[Any]:
        consumer = _consumer(self)
        if _is_exported(self.dl_state.source) and self.dl_state.options.training:
            raise ValueError(
                "This training loader has no items, as in an exported learner. To train, assign loaders with items to "
                "learn.dls. To predict, use learn.dls.test_dl(items)."
            )
        current = self.current if self._planned and self.current is not None else self.plan_pass()
        self._planned = False
        with nullcontext() if consumer is None else PlannedLoader.around_pass(consumer, self):
            batches = current.batches()
            if self.dl_state.bad_item_log.of_test_set and not (consumer and consumer.has_stock_loop):
                batches = _while_complete(current, batches)
            yield from batches

    def get_idxs(self) -> list[Any]:
        """Return the keys of the next pass, in order."""
        self.follow_generator()
        source, epoch_seed = self.dl_state.source, self.dl_state.epoch_seed
        pinned = compat.pinned_order(source.dl)
        source.epoch = epoch_seed.passes
        keys: list[Any] = source.order(self.dl_state.layout, epoch_seed.peek()).tolist()
        return keys if pinned is None else list(pinned)

    def one_batch(self) -> Any:
        """Return a batch. This does not count as a pass, so it changes no later order."""
        return one_batch(self.dl_state)

    def show_batch(self, b: Any = None, *args: Any, unique: bool = False, **kwargs: Any) -> Any:
        """Show a batch as fastai does, but leave the plan and the random state alone."""
        self._note_types()
        dl = self.dl_state.source.clone().dl
        with rng.fork_rng(self.dl_state.epoch_seed.branch("show").seed, cuda=True):
            batch = self.one_batch() if b is None else b
            if stock.inherits(dl, TfmdDL, "show_batch") and isinstance(batch, Mapping):
                decoded = dl.decode(batch)
                if isinstance(decoded, Mapping) and not hasattr(decoded, "show"):  # which fastai cannot show
                    return MappingView(self).show_batch(batch, *args, **kwargs)
            return dl.show_batch(b if unique else batch, *args, unique=unique, **kwargs)

    def to_detach(self, b: Any, cpu: bool = True, gather: bool = True) -> Any:
        """Detach `b` for `learn.to_detach`. This never gathers, which fastai's own would do under `torchrun`."""
        return to_detach(b, cpu=cpu, gather=False)

    def close(self) -> None:
        """End the workers that this loader has kept, and free their buffers. The next pass starts new ones."""
        self.dl_state.close()

    def clear_cache(self) -> None:
        """Empty the cache of this loader, and of the others in its `DataLoaders`."""
        self.dl_state.shared.cache.clear()


def _consumer(dl: PlannedLoader) -> Consumer | None:
    """Return the learner whose method is looping over `dl` as its `learn.dl`, or None for any other loop.

    A loader from `rebatch` must guard a learner's pass even if the learner has no callback of ours. fastai tells a
    loader nothing of its learner, so only the frame that iterates it can.
    """
    frame = inspect.currentframe()
    generator = frame and frame.f_back
    loop = generator and generator.f_back
    owner = loop and loop.f_locals.get("self")
    if loop is None or not isinstance(owner, Learner) or vars(owner).get("dl") is not dl:
        return None
    return Consumer(owner, has_stock_loop=loop.f_globals is vars(fastai.learner))


def _is_exported(source: Source) -> bool:
    """Whether the stock loader has had items, from which it knows the types in its batches, and now has none."""
    return source.dl.n == 0 and compat.knows_types(source.dl)


def _while_complete(current: EpochIterator, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Yield the `batches` of a pass, but raise in place of the first whose rows are out of line with the items."""
    current.needs_every_row = True
    with closing(batches):
        for batch in batches:
            current.check_rows()
            yield batch


# Pickled loaders refer to this function by name.
def _restore(dl_state: LoaderState, followers: list[PlannedLoader]) -> PlannedLoader:
    loader = PlannedLoader(dl_state)
    loader.followers = [dl for dl in followers if type(dl) is PlannedLoader]  # an empty one comes back as stock
    return loader


def _with_assigned(options: Options, given: dict[str, Any]) -> Options:
    """Return `options` with those `given` for this one loader. A size or worker count then follows no other loader."""
    given = checked(given)
    options = with_given(options, given, LOADER_OPTIONS)
    if "bs" in given:
        options = replace(options, val_mult=None)
    return replace(options, own_workers=True) if "num_workers" in given else options


def _new_source(source: Source, dataset: Any, cls: type | None, options: Options, kwargs: dict[str, Any]) -> Source:
    """Return the source for `new`. It is a copy where possible, since fastai's `new` forgets settings."""
    if dataset is None and cls is None and kwargs.keys() <= _COPIED:
        source = source.clone()
        for name in kwargs.keys() - {"shuffled", "device"}:  # `shuffled` is a slip in fastai's `tta`
            as_pipeline = isinstance(getattr(source.dl, name), Pipeline)
            setattr(source.dl, name, Pipeline(kwargs[name]) if as_pipeline else kwargs[name])
        if "device" in kwargs:
            source.dl.to(kwargs["device"])
        return source
    template = source.clone()
    if dataset is not None:
        vars(template.dl).pop("get_idxs", None)
        # Whether the old dataset could be indexed says nothing about the new one.
        kwargs = {"indexed": None, **kwargs} if not template.dl.indexed or template.dl.n == 0 else kwargs
    if template.dl.n == 0:
        compat.skip_type_probe(template.dl)
    sizes = {"bs": options.bs or template.dl.bs, "shuffle": options.shuffle, "drop_last": options.drop_last}
    dl = template.new_loader(dataset, cls=cls, **sizes, **kwargs)
    if dataset is not None or cls is not None:
        new = source_for(dl)
        new.torch_collation = source.torch_collation
        return new
    template.dl = dl
    return template
