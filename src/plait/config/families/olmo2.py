from plait.config.families import Family

FAMILY = Family("olmo2", ("Olmo2ForCausalLM",), defaults={"rms_norm_eps": 1e-5})
