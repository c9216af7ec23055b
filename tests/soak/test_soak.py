"""A few seconds of benchmarks/soak.py, which is also the long form."""

import soak


def test_a_short_soak_on_a_hybrid_with_a_drafter(capsys):
    short = ["--seconds=0", "--rounds=2", "--cases=15", "--longest=450", "--max-total-tokens=800"]
    status = soak.main(["small-hybrid", *short, "--speculative-algorithm=NGRAM", "--tolerance=2e-5", "--device=cpu"])
    assert status == 0, capsys.readouterr().out
