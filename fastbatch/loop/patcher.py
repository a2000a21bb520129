"""Putting wrappers around the methods of one `Learner` instance. The class, and other learners, are not touched."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastai.learner import Learner

from fastbatch.compat import LOOP_METHODS
from fastbatch.loop.wrapper import Body, Method, WithEvents, Wrapper

#: The hook point for each stage. fastai runs all stages through one method, and tells them apart by these names.
STAGE_HOOKS: dict[str, Method] = {
    "fit": Wrapper.wrap_fit,
    "epoch": Wrapper.wrap_epoch,
    "train": Wrapper.wrap_train,
    "validate": Wrapper.wrap_validate,
    "batch": Wrapper.wrap_batch,
}
#: The hook point for each method of the learner.
METHOD_HOOKS: dict[str, Method] = {
    "all_batches": Wrapper.wrap_all_batches,
    "one_batch": Wrapper.wrap_one_batch,
    LOOP_METHODS["compute"]: Wrapper.wrap_do_one_batch,
    LOOP_METHODS["update"]: Wrapper.wrap_do_grad_opt,
    LOOP_METHODS["backward"]: Wrapper.wrap_backward,
    LOOP_METHODS["step"]: Wrapper.wrap_opt_step,
    LOOP_METHODS["event"]: Wrapper.wrap_event,
    "fit": Wrapper.wrap_fit_call,
    "predict": Wrapper.wrap_predict,
    "show_results": Wrapper.wrap_show_results,
    "summary": Wrapper.wrap_summary,
    "save": Wrapper.wrap_save,
    "load": Wrapper.wrap_load,
    "export": Wrapper.wrap_export,
    "add_cbs": Wrapper.wrap_add_cbs,
}


def install(learn: Learner, wrappers: Sequence[Wrapper], stages: list[str]) -> dict[str, Any]:
    """Wrap the methods that `wrappers` have hooks for, and return what `uninstall` needs.

    While the learner runs, `stages` holds the names of the stages under way, from the outermost.
    """
    innermost_first = sorted(wrappers, key=lambda wrapper: wrapper.position, reverse=True)

    def overrides(hook: Method) -> list[Method]:
        return [getattr(w, hook.__name__) for w in innermost_first if getattr(type(w), hook.__name__) is not hook]

    def original(name: str) -> Method:
        return vars(learn).get(name) or partial(getattr(type(learn), name), learn)

    stage_hooks = {stage: overrides(hook) for stage, hook in STAGE_HOOKS.items()}
    around_stage = overrides(Wrapper.wrap_with_events)
    around_stage.append(partial(_run_stage, stage_hooks, stages))
    methods = {LOOP_METHODS["stage"]: _nest(around_stage, original(LOOP_METHODS["stage"]))}
    for name, hook in METHOD_HOOKS.items():
        if hooks := overrides(hook):
            methods[name] = _nest(hooks, original(name))
    replaced = {name: vars(learn).get(name) for name in methods}
    vars(learn).update(methods)
    return replaced


def uninstall(learn: Learner, replaced: dict[str, Any]) -> None:
    """Give the learner back the methods that it had, also those that the user had set on the instance."""
    for name, own in replaced.items():
        vars(learn).pop(name, None)
        if own is not None:
            vars(learn)[name] = own


def assigned_since(learn: Learner, replaced: dict[str, Any]) -> dict[str, Any]:
    """Return the methods that someone else has set on the learner, in place of those from `install`."""

    def is_ours(method: Any) -> bool:
        function = method.func if type(method) is partial else None
        return function is _run_stage or isinstance(getattr(function, "__self__", None), Wrapper)

    return {name: method for name in replaced if (method := vars(learn).get(name)) and not is_ours(method)}


def _nest(hooks: Sequence[Method], inner: Method) -> Method:
    # Partials, not closures: `deepcopy(learn)` must give a learner whose methods act on the copy.
    for hook in hooks:
        inner = partial(hook, inner)
    return inner


def _run_stage(
    hooks: dict[str, list[Method]], stages: list[str], original: Callable[..., None], body: Body, name: str, *rest: Any
) -> None:
    """Stand in for fastai's method that runs `body` between the events of the stage `name`."""
    with_events: WithEvents = _nest(hooks.get(name, ()), lambda wrapped_body: original(wrapped_body, name, *rest))
    stages.append(name)
    try:
        with_events(body)
    finally:
        stages.pop()
