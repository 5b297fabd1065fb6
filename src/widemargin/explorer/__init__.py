"""The Explorer: a local web interface to the workbench functions."""

from widemargin.core.extras import require_extra
from widemargin.core.writing import AnyPath


def explore(
    file: AnyPath | None = None,
    *,
    port: int = 0,
    open_browser: bool = True,
    device: str | None = None,
) -> None:
    """Print the page's URL and serve it until Ctrl-C. `port` 0 selects a free port.

    `device` is the device on which the exact models train and predict.
    """
    require_extra("explorer", "The Explorer", "nicegui")
    from widemargin.explorer.server import serve  # The worker process must not import NiceGUI.

    serve(file, port, open_browser, device)
