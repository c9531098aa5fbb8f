"""Models that the matcher was not developed with, as `--model other_models.py:NAME` functions."""

import paddle


def _classifier(context, network, checkpoint_layers):
    image = paddle.static.data("image", [context.batch_size, 3, 64, 64])
    label = paddle.static.data("label", [context.batch_size, 1], "int64")
    checkpoints = []
    for layer in checkpoint_layers:
        layer.register_forward_post_hook(lambda _, inputs, output: checkpoints.append(output))
    return {"loss": paddle.nn.functional.cross_entropy(network(image), label), "checkpoints": checkpoints}


def resnet(context):
    network = paddle.vision.models.resnet18(num_classes=10)
    return _classifier(context, network, [network.layer1, network.layer2, network.layer3])


def mobilenet(context):
    network = paddle.vision.models.mobilenet_v2(num_classes=10)
    return _classifier(context, network, list(network.features)[3::4])


def squeezenet(context):
    network = paddle.vision.models.squeezenet1_1(num_classes=10)
    return _classifier(context, network, [network._conv2, network._conv4, network._conv6])


def translator(context):
    source, target = (paddle.static.data(name, [context.batch_size, 8, 32]) for name in ("source", "target"))
    network = paddle.nn.Transformer(32, 4, 2, 2, 64)
    checkpoints = []
    for layer in (*network.encoder.layers, *network.decoder.layers):
        layer.register_forward_post_hook(lambda _, inputs, output: checkpoints.append(output))
    return {"loss": paddle.nn.functional.mse_loss(network(source, target), target), "checkpoints": checkpoints}
