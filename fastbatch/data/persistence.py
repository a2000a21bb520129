"""Whether a loader's workers are kept between passes, and whether they begin a pass before it is asked for."""

from fastbatch.data import changes
from fastbatch.data.build import Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.steps import PassId
from fastbatch.data.workers import starting
from fastbatch.data.workers.process import WorkerSettings
from fastbatch.utils.log import logger


def worker_settings(dl_state: LoaderState, builder: Builder, count: int) -> WorkerSettings:
    """Return the settings for a pass. Workers are kept if a change to the data would be seen, or if the user asks."""
    options, asked = dl_state.options, dl_state.options.asked_to_persist
    settings = WorkerSettings(count, options.prefetch_factor, dl_state.pinned)
    if not options.persistent_workers:
        return settings
    if dl_state.pool.changes_itself and not asked:
        logger.debug("Not keeping workers after the pass: loading items has changed their copy of the data")
        return settings
    scan = dl_state.source.scan(changes.THOROUGH if asked else changes.QUICK)
    if not scan.complete and not asked:
        logger.debug("Not keeping workers after the pass: the data is too large or too opaque to see a change in it")
    dl_state.probed.may_work_ahead = scan.conclusive and not scan.reach.users_dataset
    cache_file = builder.dataset_cache.store.file.name if builder.dataset_cache else None
    return settings._replace(
        persistent=scan.complete or asked,
        self_check=scan.complete and scan.reach.users_code and not asked,
        works_ahead=dl_state.probed.may_work_ahead,
        state=(scan.signature, cache_file, options.fast_images, options.presize),
    )


def work_ahead(dl_state: LoaderState) -> None:
    """Have the workers begin the next pass now, if any change to its items in the meantime would be seen."""
    keeps_workers = dl_state.options.persistent_workers and dl_state.source.in_workers
    if keeps_workers and (reason := _try_to_work_ahead(dl_state)) is not None:
        logger.debug("Not working ahead on the next pass: %s", reason)


def _try_to_work_ahead(dl_state: LoaderState) -> str | None:
    """Begin the next pass, or return the reason not to. The cheap checks come first."""
    source = dl_state.source
    unseen = "the dataset is the user's own class, or a change to its items might not be seen"
    if not source.can_plan_ahead():
        return "drawing its order may have side effects"
    if not dl_state.worker_count():
        return "the loader has no workers"
    if not dl_state.probed.may_work_ahead:  # spares a scan; the next pass scans anyway, and may change this
        return unseen
    source.set_split()
    if dl_state.options.cache and not dl_state.shared.cache.can_check_by_scan(source):
        return "the cache must be checked first"
    builder = dl_state.builder()
    if not (count := dl_state.workers_for(builder)):
        return "it needs no workers"
    settings = worker_settings(dl_state, builder, count)
    if not settings.works_ahead:
        return unseen
    if (reason := starting.why_cannot_start(builder)) is not None:
        return reason
    layout, seed = dl_state.layout, dl_state.epoch_seed.peek()
    planned = source.steps(layout, seed)
    logger.debug("Working ahead on the next pass, with %d workers", count)
    dl_state.pool.prefetch(builder, settings, planned.steps, PassId(planned.digest, layout, seed))
    return None
