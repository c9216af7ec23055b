from plait.config.conventions import PADDED_POSITIONS
from plait.config.families import Family, bert

FAMILY = Family(
    bert.named("Roberta", "XLMRoberta", "Camembert"),
    defaults={**bert.FAMILY.defaults, **PADDED_POSITIONS},
    renames=bert.RENAMES,
)
