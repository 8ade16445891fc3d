from tl_blockscaled.backends.quantize import plan_quantize
from tl_blockscaled.runtime import Recipe, typical_target
from tl_blockscaled.specs.quantize import QuantizeSpec


def quantizer(format, rule, arch):
    """The `T.prim_func` that quantizes aligned bfloat16, with any tensor scale given."""
    plan = plan_quantize(typical_target(arch), QuantizeSpec(format, rule), (1, 4096))
    (recipe,) = (step.action for step in plan.steps if isinstance(step.action, Recipe))
    return recipe.trace()
