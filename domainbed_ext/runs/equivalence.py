"""Says when a run's settings leave nothing of its method, so that it trains as ERM does."""

from domainbed_ext.runs.header import RunHeader

# All that these add to ERM's loss compares the source domains of a step, or mixes or weighs them.
_NEED_TWO_DOMAINS = {"CORAL", "MMD", "Mixup", "GroupDRO", "VREx", "IGA", "Fishr", "DANN", "CDANN"}
# These add nothing to ERM's loss if those of the listed hyperparameters that they have are all 0 or false.
_SWITCHES = {
    "CORAL": ["mmd_gamma"],
    "VAUE": ["ensemble"],
    "FACT": ["fact_mix", "fact_weight"],
    "SAGM": ["sagm_rho", "sagm_alpha"],
    # The authors' own class calls its weight `ld`.
    "MIRO": ["miro_lambda", "ld"],
    # DomainBed's
    "MMD": ["mmd_gamma"],
    "CausIRL_CORAL": ["mmd_gamma"],
    "CausIRL_MMD": ["mmd_gamma"],
    "GroupDRO": ["groupdro_eta"],
    "IRM": ["irm_lambda", "irm_penalty_anneal_iters"],
    "VREx": ["vrex_lambda", "vrex_penalty_anneal_iters"],
    "IB_ERM": ["ib_lambda"],
    "IB_IRM": ["ib_lambda", "irm_lambda", "irm_penalty_anneal_iters"],
    "IGA": ["penalty"],
    "SD": ["sd_reg"],
    "Fishr": ["lambda"],
    "DANN": ["lambda"],
    "CDANN": ["lambda"],
    "CAD": ["lmbda"],
    "CondCAD": ["lmbda"],
    # Those of SWAD's family
    "SAM": ["rho"],
}
# These are ERM with a style.
_STYLES = {"MixStyle", "DSU", "EFDMix"}
# The first format that records where a style acted.
_RECORDS_RESTYLED = 3


def why_erm(header: RunHeader) -> str | None:
    """Returns a clause that says why a run equals ERM with the same optimiser and add-ons, or None if it does not."""
    algorithm, hparams = header.args.algorithm, header.own_hparams
    if algorithm in _NEED_TWO_DOMAINS and 1 in (len(header.sources), hparams.get("domains_per_batch")):
        return "each step sees one source domain"
    if algorithm == "SWAD" and hparams.get("averaging") == "none":
        return "it averages no weights"
    if algorithm in _STYLES and "style" in hparams:
        return None if _restyles(header) else "it restyles no feature map"
    switches = [name for name in _SWITCHES.get(algorithm, ()) if name in header.hparams]
    if (
        not switches
        or any(header.hparams[name] != 0 for name in switches)
        or (algorithm == "VAUE" and _restyles(header))
    ):
        return None
    if algorithm == "VAUE":
        return "it has neither its ensemble nor a style"
    return f"{' and '.join(switches)} {'is' if len(switches) == 1 else 'are'} 0"


def _restyles(header: RunHeader) -> bool:
    if not header.hparams.get("tau", 1):
        return False
    if header.info.format_version >= _RECORDS_RESTYLED:
        return bool(header.info.restyled)
    return header.hparams.get("style") != "none" and header.hparams.get("visual_alignment", True)
