from mindspore_serving.server import distributed, register

model = distributed.declare_servable(rank_size=2, stage_size=1)


@register.register_method(output_names=["y"])
def predict(x):
    return register.add_stage(model, x, outputs_count=1)
