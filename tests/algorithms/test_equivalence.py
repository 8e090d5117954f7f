"""A run is said to equal ERM exactly where its method takes ERM's steps."""

import copy

import pytest
import torch

from domainbed_ext.algorithms import from_domainbed
from domainbed_ext.runs import equivalence, run
from tests.support.helpers import make_algorithm, minibatches
from tests.support.written_runs import flat, write_run

OURS = [
    ("CORAL", 1, {}),
    ("CORAL", 3, {"mmd_gamma": 0}),
    ("MixStyle", 3, {"tau": 0}),
    ("EFDMix", 3, {"style": "none"}),
    ("SWAD", 3, {"averaging": "none"}),
    ("SAGM", 3, {"sagm_rho": 0, "sagm_alpha": 0}),
    ("FACT", 3, {"fact_mix": 0, "fact_weight": 0}),
    ("VAUE", 3, {"ensemble": False, "visual_alignment": False, "optimizer": "adam", "weight_decay": 0}),
]
DOMAINBEDS = [
    *((name, 1, {}) for name in ("MMD", "Mixup", "GroupDRO", "VREx", "IGA", "Fishr")),
    ("IRM", 3, {"irm_lambda": 0, "irm_penalty_anneal_iters": 0}),
    ("SD", 3, {"sd_reg": 0}),
]
DIFFERENT = [
    ("CORAL", 2, {}),
    ("MixStyle", 1, {"tau": 1, "mix_alpha": 1}),
    ("SAGM", 3, {"sagm_alpha": 0}),
    ("VAUE", 3, {"ensemble": False, "tau": 1, "optimizer": "adam", "weight_decay": 0}),
]


def header_of(folder, algorithm, name, targets, **hparams):
    info = {"format_version": 3, "restyled": getattr(algorithm, "aligned_stages", [])}
    return run.load(write_run(folder, targets, flat(0.5), info, algorithm.hparams | hparams, algorithm=name))[0].header


@pytest.mark.parametrize(("name", "sources", "hparams"), OURS + DOMAINBEDS + DIFFERENT)
def test_a_reason_is_given_where_the_steps_are_erms(name, sources, hparams, tmp_path):
    if (name, sources, hparams) in DOMAINBEDS and not from_domainbed.is_available():
        pytest.skip("DomainBed is not on PYTHONPATH")
    method, erm = make_algorithm(name, domains=sources, **hparams).double(), make_algorithm("ERM").double()
    erm.network.load_state_dict(copy.deepcopy(method.network.state_dict()))
    for step in range(2):
        # FACT clips pixels, so these stay between black and white.
        batch = [(x.tanh(), y) for x, y in minibatches(step, [4] * sources, dtype=torch.float64)]
        method.update(batch)
        erm.update(batch)
    takes_erms_steps = torch.allclose(method.classifier.weight, erm.classifier.weight, rtol=0, atol=1e-6)
    reason = equivalence.why_erm(header_of(tmp_path, method, name, list(range(4 - sources))))
    assert bool(reason) == takes_erms_steps == ((name, sources, hparams) not in DIFFERENT)


def test_one_domain_in_a_step_counts_as_one_source_and_erm_needs_no_reason(tmp_path):
    coral, erm = make_algorithm("CORAL"), make_algorithm("ERM")
    assert equivalence.why_erm(header_of(tmp_path, coral, "CORAL", [0], domains_per_batch=1))
    assert equivalence.why_erm(header_of(tmp_path, erm, "ERM", [0], domains_per_batch=1)) is None
