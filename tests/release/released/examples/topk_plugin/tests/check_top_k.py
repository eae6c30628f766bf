import probekit as pk

SITE = "blocks.2.mlp.hook_post"


def by_hand(module):
    def keep_eight(_, args):
        eighth = args[0].sort(descending=True).values[..., 7:8]
        return args[0] * (args[0] >= eighth)

    return module.transformer.h[2].mlp.c_proj.register_forward_pre_hook(keep_eight)


def test_top_k_passes_the_five_checks():
    pk.testing.check(
        pk.wrap("distilbert/distilgpt2"),
        ["The cat sat on the", "Hello there"],
        pk.intervention("top_k", site=SITE, k=8),
        neutral=pk.intervention("top_k", site=SITE, k=3072),
        oracle=by_hand,
    )
