"""The back end for torch.distributed: `dist.init_process_group("weftline")`.

PyTorch finds it by its entry point. With a release that looks for none, call `register()` first.
"""


def register() -> None:
    """Makes "weftline" the name of a back end."""
    import torch.distributed as dist

    from ._backend import create

    dist.Backend.register_backend("weftline", create, extended_api=True, devices=["cpu", "cuda"])
