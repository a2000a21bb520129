"""Applying the options `n`, `val_n` and `sharded` to the loaders that a factory was given."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastai.data.load import DataLoader
from torch.utils import data

from fastbatch.data.loader import PlannedLoader
from fastbatch.data.sources import Source, source_for, stock
from fastbatch.data.sources.stream import ShardedSource, StreamSource, no_length_error
from fastbatch.utils import rng


def sources_for(loaders: Sequence[Any], given: Mapping[str, Any]) -> list[Source]:
    """Return a source around a copy of each loader, stock or ours. The options in `given` go to those of streams."""
    streams = [_is_stream(_stock_loader(dl)) for dl in loaders]
    if given.get("sharded") and not any(streams):
        raise ValueError(
            "sharded=True is for iterable datasets that split themselves among the ranks, and this one is indexed. "
            "Leave it out, and give every rank the whole dataset: fastbatch shares it out."
        )
    for option, applies, which in (("n", streams[0], "training"), ("val_n", any(streams[1:]), "validation")):
        if option in given and not applies:
            raise ValueError(
                f"{option}={given[option]} is the length of an iterable dataset, and the {which} set is not one. Leave "
                "it out. To use a part of an indexed dataset, pass a torch.utils.data.Subset."
            )
    return [
        _stream_source(dl, "val_n" if i else "n", given) if is_stream else _source(dl)
        for i, (dl, is_stream) in enumerate(zip(loaders, streams, strict=True))
    ]


def _source(dl: Any) -> Source:
    return (dl.dl_state.source if isinstance(dl, PlannedLoader) else source_for(dl)).clone()


def _stock_loader(dl: Any) -> Any:
    """Return the loader behind one of ours, and any other as it is."""
    if not isinstance(dl, PlannedLoader):
        return dl
    return getattr(dl.dl_state.source, "foreign", None) or dl.dl_state.source.dl


def _is_stream(dl: Any) -> bool:
    if isinstance(dl, DataLoader):
        return not dl.indexed
    return isinstance(dl.dataset if isinstance(dl, data.DataLoader) else dl, data.IterableDataset)


def _stream_source(dl: Any, option: str, given: Mapping[str, Any]) -> Source:
    n, sharded = given.get(option), given.get("sharded")
    ours, original = isinstance(dl, PlannedLoader), _stock_loader(dl)
    if ours and isinstance(dl.dl_state.source, StreamSource):
        source = dl.dl_state.source
    elif not (n or sharded) and (ours or not StreamSource.accepts(dl)):
        return _source(dl)  # it runs unchanged
    elif isinstance(original, DataLoader | data.DataLoader) and stock.batches_as_usual(original):
        with rng.fork_rng():
            source = StreamSource.around(original)
    else:
        raise ValueError(
            f"This {type(original).__name__} makes its own batches, so {option if n else 'sharded'} cannot apply. Pass "
            "the stream of single items to dls_from_dsets, with `bs` and `collate_fn`."
        )
    sharded = isinstance(source, ShardedSource) if sharded is None else sharded
    if not sharded and source.has_worker_hook() and source.options().num_workers:
        raise ValueError(
            f"This loader's stream relies on a hook in its workers, and with {option}= alone the main process reads "
            "it. Add sharded=True, which reads in workers, and on several ranks split the stream by rank."
        )
    if sharded and not (n or source.n_is_given):
        raise TypeError(
            f"sharded=True needs {option}=, the number of {'validation' if option == 'val_n' else 'training'} items in "
            "an epoch on all ranks together: a stream's own length may be that of one rank's share."
        )
    if n is None and source.dl.n is None:
        raise no_length_error(source.dl.dataset, option)
    return source.with_settings(n, sharded)
