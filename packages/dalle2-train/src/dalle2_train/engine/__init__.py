"""The one training engine, and the loop that drives it.

`engine` takes one model's step, with `batches`, `schedule`, `optimizers`, `average` and `tally`.
`loop` repeats that for a stage, with `meter`, `timer`, `signals`, `validation` and `resume`.
`hardware`, `ranks` and `seeds` serve both. `config` and `errors` import no torch.
"""
