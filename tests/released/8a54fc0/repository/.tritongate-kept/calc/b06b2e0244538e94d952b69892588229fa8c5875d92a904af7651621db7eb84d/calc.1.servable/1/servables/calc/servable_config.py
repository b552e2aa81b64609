import numpy as np
from mindspore_serving.server import register

context = register.Context(thread_num=1, thread_affinity_core_list=[0], enable_parallel=False)
context.append_device_info(register.CPUDeviceInfo(precision_mode="origin"))
context.append_device_info(register.GPUDeviceInfo(precision_mode="fp16"))
context.append_device_info(
    register.AscendDeviceInfo(
        insert_op_cfg_path="aipp.cfg",
        input_format="NCHW",
        input_shape="x:1,2",
        output_type="FP32",
        precision_mode="force_fp16",
        op_select_impl_mode="high_precision",
        fusion_switch_config_path="fusion.cfg",
        buffer_optimize_mode="l2_optimize",
    )
)
register.GpuOptions(precision_mode="origin")
register.AclOptions(input_format="ND")
net = register.declare_model(model_file="net.mindir", model_format="MindIR", context=context)


def widen(x):
    if x.min() < 0:
        raise ValueError("x is negative")
    return x.astype(np.float32)


def twice(x):
    return net.call(net.call(x))


def greetings(instances):
    for name, blob in instances:
        yield f"hello {name}", bytes(blob)[::-1]


def total(y):
    return y.sum()


@register.register_method(output_names=["y", "best"])
def predict(x):
    x = register.add_stage(widen, x, outputs_count=1)
    y = register.add_stage(net, x, outputs_count=1, tag="net")
    return y, register.add_stage("argmax_cpp", y, outputs_count=1)


@register.register_method(output_names="y")
def repeat(x):
    return register.add_stage(twice, x, outputs_count=1)


@register.register_method(output_names=["text", "reversed"])
def greet(name, blob):
    return register.add_stage(greetings, name, blob, outputs_count=2, batch_size=4)


@register.register_method(output_names=["total"])
def legacy(x):
    x = register.call_preprocess(widen, x)
    y = register.call_servable(x)
    y = register.call_postprocess(total, y)
    return y
