"""What a quantized model remembers of its making: its manifest, and the folds that its weights went through.

Both are plain data. They go with a pickle, and in the metadata of a state dict, so they follow the codes.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from qpass.evidence import hashes
from qpass.evidence.findings import Finding
from qpass.nn import PackedStore, is_quantized
from qpass.nn.functions import Packed
from qpass.numerics.basis import Change

Folds = dict[str, list[list[Change]]]

_ATTRIBUTE = "_qpass_provenance"


def attach(model: nn.Module, manifest: dict[str, Any], folds: Folds | None) -> None:
    if _ATTRIBUTE not in vars(model):
        model.register_state_dict_post_hook(_save)
        model.register_load_state_dict_pre_hook(_load)
    plain = {name: [[(*change,) for change in fold] for fold in own] for name, own in (folds or {}).items()}
    setattr(model, _ATTRIBUTE, {"manifest": manifest, "folds": None if folds is None else plain})


def manifest_of(model: nn.Module) -> dict[str, Any] | None:
    return vars(model).get(_ATTRIBUTE, {}).get("manifest")


def note(model: nn.Module, **sections: Any) -> None:
    """Replace sections of the manifest, if there is one. Copies and state dicts keep theirs."""
    if (manifest := manifest_of(model)) is not None:
        setattr(model, _ATTRIBUTE, vars(model)[_ATTRIBUTE] | {"manifest": manifest | sections})


def state_of(model: nn.Module) -> dict[str, str]:
    dtypes = ", ".join(sorted({str(parameter.dtype).removeprefix("torch.") for parameter in model.parameters()}))
    return {"codes": hashes.codes_hash(model), "float": hashes.weights_hash(model), "dtype": dtypes}


def is_same_state(before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """After a cast, only the codes can tell."""
    return before["codes"] == now["codes"] and (before["float"] == now["float"] or before["dtype"] != now["dtype"])


def source_findings(manifest: Mapping[str, Any], reference: nn.Module | None, tokenizer: Any) -> list[Finding]:
    findings = []
    if reference is not None and (found := hashes.weights_hash(reference)) != manifest["source"]["weights_hash"]:
        message = (
            f"the codes and scales were made from weights with the hash {manifest['source']['weights_hash'][:12]}, but "
            f"this float model's is {found[:12]}. After a fine-tune, a merge or a cast, quantize again"
        )
        findings.append(Finding("stale scales", message, is_fatal=True))
    if tokenizer is not None and (known := manifest["tokenizer"]) is not None:
        given = hashes.tokenizer_hashes(tokenizer)
        for part, cause in (("vocabulary", "tokenizer"), ("template", "chat template")):
            if given[part] != known[part]:
                message = f"this is not the {cause} that the model was quantized with"
                findings.append(Finding(cause, message, is_fatal=True))
    return findings


def findings(model: nn.Module, reference: nn.Module | None, tokenizer: Any) -> list[Finding]:
    """The ways in which these three do not belong together."""
    if (manifest := manifest_of(model)) is None:
        return []
    # Another quantized model, or one that only replays stored results, makes no claim to be the source.
    is_float = reference is not None and not is_quantized(reference) and any(True for _ in reference.parameters())
    found = source_findings(manifest, reference if is_float else None, tokenizer)
    if not is_same_state(manifest["state"], state_of(model)):
        message = (
            "the model's tensors have changed since its scales were set. After training it, quantize again; after "
            "loading a state dict that lost its metadata, attach the manifest that was saved with it"
        )
        found.append(Finding("stale scales", message, is_fatal=True))
    return found


def folds_from(reference: nn.Module, model: nn.Module) -> Folds:
    """What takes the reference's weights to the model's basis."""
    if (folds := vars(model).get(_ATTRIBUTE, {}).get("folds")) is None:
        raise ValueError("This model does not remember how its layers were rewritten. Quantize it again")
    if is_quantized(reference):
        raise ValueError("To look inside the layers, reference= must be the float model")
    if problems := findings(model, reference, None):
        raise ValueError(f"The layers cannot be compared with this reference: {problems[0]}")
    return {name: [[Change(*change) for change in fold] for fold in own] for name, own in folds.items()}


# Pickled models name the next two.
def _save(model: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_ATTRIBUTE] = vars(model)[_ATTRIBUTE]


def _load(model: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """Runs before anything is copied, so a refusal leaves the model as it was."""
    for path, module in model.named_modules(prefix=prefix.removesuffix(".")):
        start = f"{path}." if path else ""
        for name, value in vars(module).items():
            if isinstance(value, Packed) and start + name in state:
                raise ValueError(
                    f"This state dict has a float {start + name}, which would leave stale codes and scales in its "
                    "place. Load it into the float model, and quantize that"
                )
        if isinstance(module, PackedStore):
            is_given = {name: start + name in state for name, _ in module.named_buffers()}
            if any(is_given.values()) and not (is_given["codes"] and is_given["scale"] and is_given["multiplier"]):
                raise ValueError(f"This state dict has only a part of {path}. Scales are stale without their own codes")
    if _ATTRIBUTE in metadata:
        setattr(model, _ATTRIBUTE, metadata[_ATTRIBUTE])
