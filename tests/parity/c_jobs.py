"""Jobs for the child process that run C Darknet's code without any correction."""

import ctypes

import numpy as np

from darknet_py.comparison.jobs import CFG_FILENAME, WEIGHTS_FILENAME
from darknet_py.comparison.libdarknet import CNetwork


def accumulate_gradients(c, net, images, boxes):
    """Run one minibatch through train_network_datum, and return its loss. pjreddie's also updates when due."""
    targets = net.build_target_table(net.layers[-1], boxes)
    if c.is_alexeyab:
        c.ffi.cdef("float train_network_datum(network, float *, float *);", override=True)
        return c.lib.train_network_datum(net.net_argument, c.get_pointer(images), c.get_pointer(targets))
    net.net.input, net.net.truth = c.get_pointer(images), c.get_pointer(targets)
    return c.lib.train_network_datum(net.net_argument)


def save_weights(c, net, output):
    if c.is_alexeyab:
        c.ffi.cdef("void save_weights(network, char *);", override=True)
    c.lib.save_weights(net.net_argument, output.encode())


def train_with_sgd(c, minibatches, output):
    """Train on (images, boxes) minibatches as C does, save the weights to `output`, and return the losses."""
    net, losses = CNetwork(c, CFG_FILENAME, WEIGHTS_FILENAME, train=True), []
    for count, minibatch in enumerate(minibatches, 1):
        losses.append(accumulate_gradients(c, net, *minibatch))
        if c.is_alexeyab and count % net.net.subdivisions == 0:
            net.net.cur_iteration[0] += 1
            c.lib.update_network(net.net_argument)
    save_weights(c, net, output)
    return losses


def train_with_adam(c, minibatches, output):
    """Train with C's gradients and the B1, B2 and eps that C parses, and save the weights to `output`.

    C has Adam only on a GPU, so the update is the formula of that kernel, in float64.
    """
    net = CNetwork(c, CFG_FILENAME, WEIGHTS_FILENAME, train=True)
    options, subdivisions = net.net, net.net.subdivisions
    options.subdivisions = len(minibatches) + 1  # so that pjreddie's fork never applies its SGD
    tensors = [
        (layer.learning_rate_scale, c.view_floats(values, size), c.view_floats(deltas, size), np.zeros((2, size)))
        for layer in net.layers[:-1]
        for values, deltas, size in [
            (layer.weights, layer.weight_updates, layer.nweights),
            (layer.biases, layer.bias_updates, layer.n),
        ]
    ]
    losses = []
    for count, minibatch in enumerate(minibatches, 1):
        losses.append(accumulate_gradients(c, net, *minibatch))
        step, remainder = divmod(count, subdivisions)
        for factor, values, deltas, (mean, square) in () if remainder else tensors:
            direction = deltas - options.decay * options.batch * subdivisions * values.astype(np.float64)
            mean += (1 - options.B1) * (direction - mean)
            square += (1 - options.B2) * (direction**2 - square)
            denominator = np.sqrt(square / (1 - options.B2**step)) + options.eps
            values += options.learning_rate * factor * mean / (1 - options.B1**step) / denominator
            deltas[:] = 0
    save_weights(c, net, output)
    return losses


def resize_image(c, image, width, height, fitting):
    return c.resize_to_input(image, width, height, fitting)


def load_network(c, cfg):
    c.lib.load_network(cfg.encode(), c.ffi.NULL, 0)


def trigger_segfault(c):
    ctypes.string_at(0)


def allocate_bytes(c, size):
    return len(bytearray(size))
