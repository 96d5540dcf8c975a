"""Neither tracker has a public hook on the end of a run. Everything unofficial that we use of them is here.

If one of these moves, the tests fail, and users still get their data when the process ends.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

Callback = Callable[[], None]

_mlflow_callbacks: list[tuple[str, Callback]] = []
_mlflow_lock = threading.Lock()


def before_wandb_finishes(run: Any, callback: Callback) -> Callback:
    """Returns a function that removes the hook."""
    try:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        hook = TeardownHook(callback, TeardownStage.EARLY)
        run._teardown_hooks.append(hook)
    except (ImportError, AttributeError):
        return lambda: None

    def remove() -> None:
        # A new list, since finish() may be going through the old one.
        run._teardown_hooks = [other for other in run._teardown_hooks if other is not hook]

    return remove


def wandb_upload_error(artifact: Any, seconds: float) -> str:
    """Why W&B refused a logged artifact, or "". Raises TimeoutError while the upload goes on.

    The public `wait()` goes on to fetch the artifact, and raises alike whichever of the two failed.
    """
    with suppress(AttributeError):  # offline there is no handle
        return str(
            artifact._save_handle.wait_or(timeout=seconds).response.log_artifact_response.error_message
        )
    return ""


def before_mlflow_ends(run_id: str, callback: Callback) -> Callback:
    """Wraps `MlflowClient.set_terminated`, through which every run ends, for as long as one is watched."""
    from mlflow import MlflowClient

    entry, client = (run_id, callback), cast(Any, MlflowClient)
    with _mlflow_lock:
        _mlflow_callbacks.append(entry)
        if not hasattr(client.set_terminated, "torchspace_wrapper"):
            client.set_terminated = _announcing(client.set_terminated)

    def remove() -> None:
        with _mlflow_lock:
            if entry in _mlflow_callbacks:
                _mlflow_callbacks.remove(entry)
            # If another library has wrapped ours since, ours stays, and does nothing.
            outermost = client.set_terminated
            if not _mlflow_callbacks and vars(outermost).get("torchspace_wrapper") == outermost:
                client.set_terminated = outermost.__wrapped__

    return remove


def _announcing(original: Any) -> Any:
    @functools.wraps(original)
    def set_terminated(client: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
        try:
            for watched, callback in list(_mlflow_callbacks):
                if watched == run_id:
                    callback()
        finally:
            result = original(client, run_id, *args, **kwargs)
        return result

    set_terminated.torchspace_wrapper = set_terminated  # type: ignore[attr-defined]
    return set_terminated
