"""A shard: one slice of the weights and of the KV cache. `config` and the model descriptions import no torch."""
