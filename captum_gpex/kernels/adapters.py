"""What a LoRA adapter could have learnt from another random start.

Its second factor `B` sees a layer's input only through the first, `A`, of which much is chance.
The mean of `B`'s kernel over fresh draws of `A` is the frozen matrix's kernel, times `‖A‖² / d`.
"""

import re
from collections.abc import Iterable, Iterator

from .. import tuned
from ..problem import Network

_SECOND = re.compile(r"(.*)\.lora_B\.([^.]+)\.weight")


def redrawn(network: Network, names: Iterable[str]) -> Iterator[tuple[str, tuple[str, float]]]:
    """Each frozen matrix under a `B` among `names`, with that `B` and the factor of its kernel."""
    for match in filter(None, map(_SECOND.fullmatch, names)):
        second, layer, adapter = match.group(0, 1, 2)
        frozen = network.named.get(name := f"{layer}.base_layer.weight")
        if frozen is not None and frozen.is_floating_point() and not frozen.requires_grad:
            first = network.named[f"{layer}.lora_A.{adapter}.weight"].detach()
            scaling = network.model.get_submodule(layer).scaling[adapter]  # type: ignore[index]
            factor = scaling**2 * first.square().sum() / first[0].numel()
            yield name, (second, tuned.REDRAWN * float(factor))
