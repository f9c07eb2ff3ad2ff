"""The kernels behind SyncBatchNorm, which torch has for CUDA only. Its own Python code makes the collectives."""

import torch


def _other_axes(batch):
    return [axis for axis in range(batch.ndim) if axis != 1]


def _along_channels(values, batch):
    return values.view(-1, *[1] * (batch.ndim - 2))


def batch_norm_stats(batch, eps):
    variance, mean = torch.var_mean(batch, _other_axes(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    batch, means, inverse_deviations, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variance = ((inverse_deviations**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(batch, weight, bias, mean, inverse_deviation, eps):
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    shift = -mean * scale + (0 if bias is None else bias)
    return batch * _along_channels(scale, batch) + _along_channels(shift, batch)


def batch_norm_backward_reduce(gradient, batch, mean, inverse_deviation, weight, *wanted):
    plain = gradient.sum(_other_axes(batch))
    centred = (gradient * (batch - _along_channels(mean, batch))).sum(_other_axes(batch))
    return plain, centred, centred * inverse_deviation, plain.clone()


def batch_norm_backward_elemt(gradient, batch, mean, inverse_deviation, weight, plain, centred, counts):
    total = counts.sum()
    slope = _along_channels(inverse_deviation**2 * centred / total, batch)
    inner = gradient - _along_channels(plain / total, batch) - (batch - _along_channels(mean, batch)) * slope
    return inner * _along_channels(inverse_deviation * (1 if weight is None else weight), batch)


def patch():
    vars(torch).update({name: kernel for name, kernel in globals().items() if name.startswith("batch_norm_")})
