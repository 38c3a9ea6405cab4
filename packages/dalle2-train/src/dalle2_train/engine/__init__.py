"""One model's training step (`engine`), and the loop that repeats it for a stage (`loop`).

`runtime` and `parallelize` decide where the step runs. `config` and `errors` import no torch.
"""
