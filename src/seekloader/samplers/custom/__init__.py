"""Other people's samplers, whose order can only be learnt by running their code.

We run it under the epoch's seed, and resume by running it again and comparing checksums. Each
module builds on those before it:

    relay         sees the program call a sampler's `set_epoch`, or assign its `epoch`
    epochs        what a sampler is given for each of the loader's epochs
    distributed   torch's DistributedSampler, which is never run
    sampler       calls a sampler's code, reaches its state and generators, and copies it
    resume_point  what a state holds of a sampler
    feed          one pass over a sampler, read only as far as it is needed
    resume        brings a sampler to a resume point, or back to an earlier pass
    calls         makes the program's calls of `set_epoch`, and can take them back
    seeker        knows where the sampler stands, and begins each pass
    replay        all of that as a `Sampling`

`torchdata_state` reads the states of torchdata's StatefulDataLoader, and `migration` makes ours of
them.
"""
