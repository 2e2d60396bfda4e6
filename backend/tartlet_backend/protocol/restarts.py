"""What may differ in a backend that has started again."""

from tartlet_backend.protocol import backend_pb2 as pb


def is_same_model(one: pb.ModelInfo, other: pb.ModelInfo) -> bool:
    """Whether a backend that has started again can go on with the runs of its last life."""
    alike = pb.ModelInfo()
    alike.CopyFrom(one)
    renew(alike, other)
    return alike == other


def renew(known: pb.ModelInfo, found: pb.ModelInfo) -> None:
    """Takes over what each start of a backend chooses anew, such as by the free memory."""
    for field in "pool_pages", "swap_pages", "pool_states", "swap_states", "kernels", "threads":
        setattr(known, field, getattr(found, field))
