"""Rotary positions as models spell them with complex numbers. Each takes `x` of (batch, length, heads, width)."""

import torch


def turns(length, width, dtype=torch.float32):
    angles = torch.outer(torch.arange(length, dtype=dtype), 100 ** -torch.linspace(0, 1, width // 2, dtype=dtype))
    return torch.polar(torch.ones_like(angles), angles)


def llama(x, table):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    shape = [size if at in (1, 3) else 1 for at, size in enumerate(pairs.shape)]
    return torch.view_as_real(pairs * table[2 : 2 + x.shape[1]].view(*shape)).flatten(3).type_as(x)


def deepseek(x, table):
    plain, rotary = x.split(x.shape[-1] // 2, -1)
    pairs = torch.view_as_complex(rotary.float().view(*rotary.shape[:-1], -1, 2))
    table = table[: x.shape[1], : pairs.shape[-1]].view(1, x.shape[1], 1, -1)
    return torch.cat([plain, torch.view_as_real(pairs * table).flatten(3).to(x.dtype)], -1)


def wan(x, table):
    """Each axis of a video turns a share of the pairs, in complex128."""
    length, heads, pairs = x.shape[1], x.shape[2], x.shape[3] // 2
    grid = 2, 2, length // 4
    shares = table.split([pairs - 2 * (pairs // 3), pairs // 3, pairs // 3], 1)
    shapes = (grid[0], 1, 1, -1), (1, grid[1], 1, -1), (1, 1, grid[2], -1)
    axes = [share[:n].view(shape).expand(*grid, -1) for share, n, shape in zip(shares, grid, shapes, strict=True)]
    table = torch.cat(axes, -1).reshape(length, 1, -1)
    videos = [torch.view_as_complex(video.to(torch.float64).reshape(length, heads, -1, 2)) for video in x]
    return torch.stack([torch.view_as_real(video * table).flatten(2) for video in videos]).float()


def gathered(x, table):
    positions = torch.arange(x.shape[1], device=x.device).flip(0)
    return (x.float().view(torch.complex64) * table[positions].unsqueeze(1).conj()).view(torch.float32).to(x.dtype)


def halves(x, table):
    turned = torch.complex(*x.float().chunk(2, -1)) * table[: x.shape[1], None]
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def two_turns(x, table):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turned = pairs * table[: x.shape[1], None] * table[1 : x.shape[2] + 1] + 0.5 * pairs
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


ROTATIONS = [llama, deepseek, wan, gathered, halves, two_turns]


def table_for(rotation, length, width):
    return turns(length + 4, width, torch.float64 if rotation is wan else torch.float32)
